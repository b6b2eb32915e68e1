"""What a trace cannot vouch for: the tensors that no example reaches, or gives a real input."""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from wolfling.model.channels import ChannelGroup, layer_of
from wolfling.model.layers import Kind
from wolfling.model.matrices import Matrix, matrices
from wolfling.model.tensors import named_tensors

UNREACHED = "which the example does not reach, may"
UNFED = "to which the example feeds only a constant, may"

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Reader(NamedTuple):
    """A layer that may read any channels that fit into its inputs."""

    inputs: int
    reason: str


class Unseen:
    """Tells which groups such tensors may touch, on a path that the trace did not take.

    Args:
        reached: The names of the tensors that the examples used.
        unfed: The groups that layers read and nothing makes, such as a recurrence's first state.
    """

    def __init__(
        self, model: nn.Module, reached: Container[str], unfed: Iterable[ChannelGroup]
    ) -> None:
        self._model, self._tensors = model, named_tensors(model)
        self._unreached: dict[str, Tensor] = {
            name: tensor for name, tensor in model.named_parameters() if name not in reached
        }
        self._readers = [*self._unreached_readers(), *self._unfed_readers(unfed)]

    def reason_to_keep(self, group: ChannelGroup) -> str:
        """Return why this group must stay whole, or "" if it need not."""
        features = group.width * min(span.block for span in group.spans)
        for reader in self._readers:
            if reader.inputs >= features:
                return reader.reason
        # A gain or a second input layer must match the channels in number, and be near them.
        sizes = {self._tensors[span.tensor].shape[span.axis] for span in group.spans} | {features}
        scope = self._scope(group)
        for name, tensor in self._unreached.items():
            if name.startswith(scope) and not sizes.isdisjoint(tensor.shape):
                return f"{layer_of(name)}, {UNREACHED} use them"
        return ""

    def _unreached_readers(self) -> Iterator[_Reader]:
        known = matrices(self._model)
        for name, tensor in self._unreached.items():
            if tensor in known and known[tensor].kind is not Kind.EMBEDDING:
                yield _Reader(_inputs(known[tensor]), f"{layer_of(name)}, {UNREACHED} read them")

    def _unfed_readers(self, unfed: Iterable[ChannelGroup]) -> Iterator[_Reader]:
        for group in unfed:
            span = next(span for span in group.spans if span.reads)
            inputs = self._tensors[span.tensor].shape[span.axis]
            yield _Reader(inputs, f"{layer_of(span.tensor)}, {UNFED} read them")

    def _scope(self, group: ChannelGroup) -> str:
        """Return the prefix of the names in the innermost module whose code holds the group."""
        path = group.spans[0].tensor.split(".")[:-1]
        while path:
            prefix = ".".join(path)
            holds_all = all(span.tensor.startswith(f"{prefix}.") for span in group.spans)
            if holds_all and not isinstance(self._model.get_submodule(prefix), _CONTAINERS):
                return f"{prefix}."
            path.pop()
        return ""


def _inputs(matrix: Matrix) -> int:
    """Return the most features that a matrix can read."""
    shape = matrix.tensor.shape
    if matrix.kind is Kind.OTHER:
        return max(shape)
    groups = getattr(matrix.layer, "groups", 1) if matrix.kind is Kind.CONVOLUTION else 1
    return shape[1 - matrix.output_axis] * groups
