"""What is left of a model: its weights, its file and its arithmetic."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from wolfling.compress.pruned_file import contents_of, savable
from wolfling.compress.structured import layout_rules
from wolfling.compress.structured.rules import is_elementwise
from wolfling.model.computed import Computation, computed_from, sources
from wolfling.model.copies import working_copy
from wolfling.model.examples import Example, call, probing, tensors_in
from wolfling.model.operations import PRODUCTS, Operation, unfused, watching
from wolfling.model.state import keeping_state

_BUFFERS, _ACTIVATIONS = "(buffers and header)", "(between activations)"


class Counts(NamedTuple):
    """The counts for one tensor, or for a model."""

    weights: int
    nonzero: int
    bytes: int
    multiply_adds: int | None

    @property
    def kept(self) -> float:
        """The share of the weights that are not zero."""
        return self.nonzero / self.weights if self.weights else 1.0


@dataclass(frozen=True)
class Summary:
    """What [`summary`][wolfling.summary] found. `str` gives its table.

    Each entry has `weights`, `nonzero`, `kept`, `bytes` and `multiply_adds`.

    Attributes:
        total: The model's counts. They include the buffers and the header in the file, and
            the products between activations, as in attention.
        tensors: Each parameter's counts, by name. A tied one comes once.

    Examples:
        >>> found = wf.summary(nn.Linear(100, 50))  # doctest: +ELLIPSIS
        tensor ...
        >>> found.total.weights
        5050
    """

    total: Counts
    tensors: Mapping[str, Counts] = field(repr=False)

    def __str__(self) -> str:
        total, parts = self.total, self.tensors.values()
        other_work = (total.multiply_adds or 0) - sum(part.multiply_adds or 0 for part in parts)
        rows = [
            ("tensor", "weights", "kept", "bytes", "multiply-adds"),
            *(_cells(name, counts) for name, counts in self.tensors.items()),
            (_BUFFERS, "", "", f"{total.bytes - sum(part.bytes for part in parts):,}", ""),
            *[(_ACTIVATIONS, "", "", "", f"{other_work:,}")] * bool(other_work),
            _cells("total", total),
        ]
        names, *columns = list(zip(*rows, strict=True))[: 4 + (total.multiply_adds is not None)]
        padded = [[name.ljust(max(map(len, names))) for name in names]]
        padded += [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _cells(name: str, counts: Counts) -> tuple[str, ...]:
    work = f"{counts.multiply_adds or 0:,}"
    return name, f"{counts.weights:,}", f"{counts.kept:.1%}", f"{counts.bytes:,}", work


def summary(model: nn.Module, example: Example | None = None) -> Summary:
    """Print and return each parameter's size, the share of it kept, and its bytes when saved.

    The total of the bytes is the size of the file that `save_pruned` writes. A weight under
    `torch.nn.utils.prune` or a parametrization counts with the zeros that its layer sees.

    Args:
        model: Any module. It is left as it is.
        example: An input: a tensor, a tuple of arguments or a dict of keyword arguments. With it,
            the multiply-adds of matrix products and convolutions are counted for all of that
            input, leaving out those with a zero weight.

    Examples:
        >>> layer = nn.Linear(100, 50)
        >>> with torch.no_grad():
        ...     layer.weight[:, 10:] = 0
        >>> found = wf.summary(layer, torch.randn(1, 100))  # doctest: +ELLIPSIS
        tensor                weights    kept  bytes  multiply-adds
        weight                  5,000   10.0%  2,...            500
        bias                       50  100.0%    200              0
        (buffers and header)                     ...
        total                   5,050   10.9%  2,...            500
        >>> found.tensors["weight"].kept
        0.1
    """
    contents = contents_of(model)
    work = None if example is None else _multiply_adds(model, example)
    effective = _effective_weights(model)
    tensors = {
        name: Counts(
            weight.numel(),
            int(effective.get(weight, weight).count_nonzero()),
            sum(part.nbytes for part in contents.parts[name].values()),
            None if work is None else work[name],
        )
        for name, weight in savable(model).items()
        if isinstance(weight, nn.Parameter)
    }
    total = Counts(
        sum(counts.weights for counts in tensors.values()),
        sum(counts.nonzero for counts in tensors.values()),
        len(contents.to_bytes()),
        None if work is None else work.total(),
    )
    print(found := Summary(total, tensors))
    return found


@torch.no_grad()
def _effective_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Return, for each parameter that may lie behind a mask, the tensor that its layer uses."""
    effective: dict[Tensor, Tensor] = {}
    with keeping_state(model), probing(model):
        for layer in model.modules():
            for tensor, name, computation, is_length in sources(layer):
                if computation is Computation.MASK:  # The layer's own is as old as its last call.
                    effective[tensor] = tensor * getattr(layer, f"{name}_mask")
                elif computation is Computation.PARAMETRIZATION and not is_length:
                    weight = getattr(layer, name)
                    effective[tensor] = weight if weight.shape == tensor.shape else tensor
    return effective


def _multiply_adds(model: nn.Module, example: Example) -> Counter[str]:
    """Count the multiply-adds by the parameter that takes part in them."""
    model = working_copy(model)
    owners = WeakTensorKeyDictionary()
    owners.update((t, name) for name, t in savable(model).items() if isinstance(t, nn.Parameter))
    sources_of_weights = computed_from(model)
    computed = {name for name, weight in model.named_parameters() if weight in sources_of_weights}
    counts: Counter[str] = Counter()

    def observe(op: Operation) -> None:
        if op.name in layout_rules.RULES and isinstance(op.args[0], Tensor):
            if name := owners.get(op.args[0]):  # A rearranged weight is still that weight.
                owners.update((result, name) for result in tensors_in(op.result))
        elif is_elementwise(op.name) or op.name == "_weight_norm_interface":
            for tensor in tensors_in(op.args):  # So is one that is masked or scaled on each call.
                for result in tensors_in(op.result) if owners.get(tensor) in computed else ():
                    if tensor.ndim > 1 and result.shape == tensor.shape:
                        owners[result] = owners[tensor]
        elif product := _product(op):
            factors, dense = product
            weight = next((factor for factor in factors if factor in owners), None)
            if weight is None:
                counts[_ACTIVATIONS] += dense
            elif dense:
                counts[owners[weight]] += dense * int(weight.count_nonzero()) // weight.numel()

    with probing(model), unfused(), watching(observe):
        call(model, example)
    return counts


def _product(op: Operation) -> tuple[list[Tensor], int] | None:
    """Return a product's factors, and its multiply-adds if none of their entries were zero."""
    if op.name == "convolution":
        x, kernel, *_, transposed, _, _ = op.args
        return [kernel], (x if transposed else op.result).numel() * kernel[0].numel()
    if op.name in ("linear", "_grouped_mm"):  # A dense layer on MPS, and a stack of experts.
        factors = list(op.args[:2])
    elif op.name in (*PRODUCTS, "addmv", "mv"):
        factors = list(tensors_in(op.args))[-2:]
    else:
        return None
    return factors, op.result.numel() * factors[0].shape[-1]
