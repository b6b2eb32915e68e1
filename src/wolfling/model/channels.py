"""Groups of coupled channels as plain data, and how their channels are ranked and zeroed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from wolfling.model.selection import MIN_SIZE

Tensors = Mapping[str, Tensor]

_VECTOR = 8
"""CPU kernels work on this many channels at a time."""


class Span(NamedTuple):
    """Where a group lies in one tensor. Channel c owns `block` indices from `start + c·block`.

    Attributes:
        reads: Whether a layer sums over these indices, and so passes the channels on.
    """

    tensor: str
    axis: int
    start: int
    block: int
    reads: bool

    def is_matrix(self, tensor: Tensor) -> bool:
        """Tell a weight that makes or reads the channels from a bias, a scale or a statistic."""
        return self.reads or tensor.numel() > tensor.shape[self.axis]


class Whole(NamedTuple):
    """Channels that cannot be removed, named after the layer that makes them."""

    name: str
    width: int
    reason: str


@dataclass(frozen=True)
class ChannelGroup:
    """Channels that the same layers make and read. An attention head counts as one channel."""

    name: str
    width: int
    spans: tuple[Span, ...]

    def part(self, span: Span, tensor: Tensor) -> Tensor:
        """View the group's part of a tensor, with the channels along the first dimension."""
        rows = tensor.detach().movedim(span.axis, 0).narrow(0, span.start, self.width * span.block)
        return rows.unflatten(0, (self.width, span.block))

    def matrices(self, tensors: Tensors) -> Iterator[tuple[Span, Tensor]]:
        """Yield the group's part of each weight that makes or reads it."""
        for span in self.spans:
            if span.tensor in tensors and span.is_matrix(tensors[span.tensor]):
                yield span, self.part(span, tensors[span.tensor])

    def readers(self, tensors: Tensors) -> list[Tensor]:
        """Return the group's part of each weight that reads it."""
        return [part for span, part in self.matrices(tensors) if span.reads]

    def scores(self, tensors: Tensors, moments: Tensors | None = None) -> Tensor:
        """Return how much each channel matters.

        With the readers' second moments `v`, that is `Σ v·w²` over the weights that read it, an
        estimate of what its removal adds to the loss. Otherwise it is the channel's share of its
        readers' squared norms, times its share of its makers'.
        """
        squares = [(span, part.float().square()) for span, part in self.matrices(tensors)]
        if moments and all(span.tensor in moments for span, _ in squares if span.reads):
            costs = [x * self.part(s, moments[s.tensor]) for s, x in squares if s.reads]
            if (scores := torch.stack(list(map(_totals, costs))).sum(0)).any():
                return scores
        shares: dict[bool, list[Tensor]] = {True: [], False: []}
        for span, part in squares:
            shares[span.reads].append(((totals := _totals(part)) / totals.sum()).nan_to_num(1))
        return torch.stack([torch.stack(some).sum(0) for some in shares.values() if some]).prod(0)

    def kept(self, level: float) -> int:
        """Return the width at this level: at least 1, and a multiple of 8 if one is near."""
        exact = (1 - level) * self.width
        aligned = _VECTOR * round(exact / _VECTOR)
        if level and self.width >= 4 * _VECTOR and 4 * abs(aligned - exact) <= exact:
            exact = min(aligned, self.width)
        return max(1, round(exact))

    def weakest(self, tensors: Tensors, level: float) -> Tensor:
        """Return the indices of the channels that go at this level. Ties go by index."""
        return self.scores(tensors).argsort(stable=True)[: self.width - self.kept(level)]

    def zero(self, tensors: Tensors, channels: Tensor) -> None:
        """Zero the matrices and kernels that make and read these channels, in place."""
        for _, part in self.matrices(tensors):
            part.index_fill_(0, channels.to(part.device), 0)


@dataclass(frozen=True, repr=False)
class Channels:
    """A model's groups of coupled channels, as [`channels`][wolfling.channels] finds them.

    Iterate over it for the groups, or print it for a table.

    Attributes:
        groups: The groups from which channels can be removed.
        whole: The channels that cannot be removed, and the layers that can lose none, each with
            the reason.
        shapes: The shape of every tensor that a group touches, by name.
        parameters: The model's own parameters by name, by which an optimizer recognises them.
            They are not part of the plain data.

    Examples:
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> [group.width for group in wf.channels(model, torch.randn(1, 20))]
        [64]
    """

    groups: tuple[ChannelGroup, ...]
    whole: tuple[Whole, ...]
    shapes: Mapping[str, tuple[int, ...]] = field(hash=False)
    parameters: Tensors = field(default_factory=dict, compare=False)

    def __iter__(self) -> Iterator[ChannelGroup]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def __repr__(self) -> str:
        pad = max([0, *(len(group.name) for group in self), *(len(w.name) for w in self.whole)])
        lines = [f"Groups of channels that can be removed: {len(self)}"]
        for group in self:
            readers = dict.fromkeys(layer_of(span.tensor) for span in group.spans if span.reads)
            lines.append(f"  {group.name:{pad}} {group.width:6}  read by {', '.join(readers)}")
        if self.whole:
            lines.append(f"Groups that stay whole: {len(self.whole)}")
            lines += [f"  {name:{pad}} {width:6}  {reason}" for name, width, reason in self.whole]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return lists, strings and numbers that JSON and `torch.save` can hold."""
        return {
            "groups": [[g.name, g.width, [list(span) for span in g.spans]] for g in self],
            "whole": [list(whole) for whole in self.whole],
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild what `to_dict` described."""
        try:
            groups = tuple(
                ChannelGroup(name, width, tuple(Span(*span) for span in spans))
                for name, width, spans in data["groups"]
            )
            shapes = {name: tuple(shape) for name, shape in data["shapes"].items()}
            found = cls(groups, tuple(Whole(*whole) for whole in data["whole"]), shapes)
            for group in groups:
                if not any(span.reads for span in group.spans) or not all(
                    0 <= start < start + group.width * block <= shapes[name][axis]
                    for name, axis, start, block, _ in group.spans
                ):
                    raise ValueError(f"{group.name} does not fit its tensors")
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"This is not what Channels.to_dict returns: {error!r}") from None
        return found

    def check(self, tensors: Tensors) -> None:
        """Refuse the tensors of another model."""
        for name, shape in self.shapes.items():
            here = tuple(tensors[name].shape) if name in tensors else "missing"
            if here != shape:
                raise ValueError(
                    f"These channels are another model's: {name} is {shape} there and {here} "
                    "here. Call wf.channels on this model."
                )

    def zero_weakest(self, tensors: Tensors, level: float) -> None:
        """Zero this share of each group's channels, in place."""
        # From the outputs back, so that a reader's dead rows do not count towards a score.
        for group in reversed(self.groups):
            group.zero(tensors, group.weakest(tensors, level))

    def covered(self, spared: set[str], min_size: int = MIN_SIZE) -> Self:
        """Keep the groups whose tensors are not spared, and have over `min_size` entries in all."""

        def is_covered(group: ChannelGroup) -> bool:
            names = {span.tensor for span in group.spans}
            size = sum(torch.Size(self.shapes[name]).numel() for name in names)
            return size > min_size and spared.isdisjoint(names)

        return replace(self, groups=tuple(filter(is_covered, self)))


def kept_indices(
    cuts: Mapping[ChannelGroup, Tensor], shapes: Mapping[str, Sequence[int]]
) -> dict[tuple[str, int], Tensor]:
    """Return, for each tensor and axis, a mask of the indices that outlast these channels."""
    kept: dict[tuple[str, int], Tensor] = {}
    for group, channels in cuts.items():
        for name, axis, start, block, _ in group.spans:
            mask = kept.setdefault((name, axis), torch.ones(shapes[name][axis], dtype=torch.bool))
            mask[start : start + group.width * block].view(-1, block)[channels] = False
    return kept


def _totals(part: Tensor) -> Tensor:
    """Sum each channel's entries. NumPy's sums do not depend on the number of threads."""
    return torch.from_numpy(part.cpu().numpy().sum(tuple(range(1, part.ndim)))).double()


def layer_of(name: str) -> str:
    """Name a weight by its layer, unless the layer may have several."""
    return name.removesuffix(".weight")
