"""Choose the channels that the maps which read them can best do without."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from wolfling.compress.reconstruction.least_squares import LeastSquares, inverse
from wolfling.compress.reconstruction.maps import LinearMap
from wolfling.model.channels import ChannelGroup, Channels, Span

_ROUNDS = 96


def zero_cheapest(
    channels: Channels,
    level: float,
    problems: Iterable[tuple[LinearMap, LeastSquares]],
    dense: Mapping[str, Tensor],
    pruned: Mapping[str, Tensor],
) -> None:
    """Zero this share of each group's channels, in the weights of `pruned`.

    A group with a reader that is not among the problems goes by its weights alone.
    """
    readers: dict[Tensor, list[tuple[ChannelGroup, Span]]] = defaultdict(list)
    for group in channels:
        for span in group.spans:
            if span.reads:
                readers[dense[span.tensor]].append((group, span))
    costs: dict[ChannelGroup, list[Tensor]] = defaultdict(list)
    seen: Counter[ChannelGroup] = Counter()
    for linear, problem in problems:
        for group, span in readers[linear.weight.base]:
            if (columns := _columns(linear, group, span)) is not None:
                costs[group].append(_costs(problem, columns))
                seen[group] += columns.numel() * linear.weight.shape[1]
    for group in reversed(channels.groups):
        if seen[group] == sum(part.numel() for part in group.readers(dense)):
            is_alive = torch.stack([x.flatten(1).any(1) for x in group.readers(dense)]).any(0)
            order = torch.stack(costs[group]).sum(0).where(is_alive, -1).argsort(stable=True)
            group.zero(pruned, order[: group.width - group.kept(level)])
        else:
            group.zero(pruned, group.weakest(pruned, level))


def _columns(linear: LinearMap, group: ChannelGroup, span: Span) -> Tensor | None:
    """Return each channel's columns in a map, if all its outputs read all the channels alike."""
    labels = torch.full_like(linear.weight.base, -1, dtype=torch.int32)
    part = group.part(span, labels)
    part.movedim(0, -1).copy_(torch.arange(group.width))
    labels = linear.weight.over(labels).flatten(2)
    first = labels[0, 0]
    counts = torch.bincount(first + 1, minlength=group.width + 1)[1:]
    if len(labels) > 1 or (labels != first).any() or not counts[0] or (counts != counts[0]).any():
        return None
    return first.argsort(stable=True)[-int(counts.sum()) :].view(group.width, -1)


def _costs(problem: LeastSquares, columns: Tensor) -> Tensor:
    """Remove the cheapest channels in turn, as Optimal Brain Surgeon does, and return their costs.

    A channel that repeats another is cheap, but only until that other has gone.
    """
    weights, inverted = problem.dense[0].clone(), inverse(problem.gram[0])
    width = len(columns)
    costs, left = weights.new_zeros(width), torch.arange(width, device=weights.device)
    highest = 0.0
    while len(left):
        own = columns[left]
        blocks = inverted[own[:, :, None], own[:, None, :]].double()
        parts = weights.T[own]
        moments = (parts @ parts.mT).double()
        current = torch.linalg.solve(blocks, moments).diagonal(0, 1, 2).sum(1)
        cheapest, order = current.sort(stable=True)
        count = -(-width // _ROUNDS)
        removed, left = left[order[:count]], left[order[count:]]
        costs[removed] = cheapest[:count].clamp(min=highest * 1.001).to(costs)
        highest = float(costs[removed].max())
        gone = columns[removed].flatten()
        update = torch.linalg.solve(inverted[gone][:, gone], inverted[gone])
        weights -= weights[:, gone] @ update
        inverted.addmm_(inverted[:, gone], update, alpha=-1)
    return costs
