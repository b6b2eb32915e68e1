"""One-shot pruning, of single weights, of blocks or of channels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from wolfling.compress.coverage import check_finite, covered
from wolfling.compress.divergence import divergence, paired_rows, predictions
from wolfling.compress.reconstruction import Reconstruction, draw_sample
from wolfling.compress.statistics import settle_statistics
from wolfling.compress.structured.choosing import By, covered_channels, is_by_channel
from wolfling.model import batch_norm
from wolfling.model.channels import Channels
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import Example, call, peek, probing
from wolfling.model.layers import Kind
from wolfling.model.matrices import matrices
from wolfling.model.randomness import seeded
from wolfling.model.selection import MIN_SIZE, Excluded, as_parts, excluded
from wolfling.model.state import keeping_state
from wolfling.model.tensors import check_model, named_tensors
from wolfling.ranges import UNIT
from wolfling.sparsity.blocks import input_axis
from wolfling.sparsity.magnitudes import zero_smallest, zero_smallest_blocks


def prune(
    model: Model,
    sparsity: float,
    *,
    by: By = "weight",
    data: Iterable[Any] | None = None,
    uniform: bool = False,
    refit: bool = True,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Return a copy of the model with its least important weights set to zero.

    The copy has the same layers and shapes, and no masks or hooks. Only matrices, kernels and
    embedding tables are pruned, never gains or biases. A weight that is zero stays zero.

    With `data`, each layer in turn gets the zeros, the weights and the bias with which it comes
    nearest to the dense layer's outputs. The level is split among the layers by what their errors
    do to the model's outputs. Should that do worse on held-out examples than pruning by magnitude,
    the latter is returned.

    Without `data`, and in embedding tables, one threshold applies to all covered tensors. It is on
    the LAMP score (Lee et al. 2021, "Layer-adaptive sparsity for the magnitude-based pruning"),
    which a tensor's scale cannot sway:

        score(w) = w² / Σ v², over the entries v of the same tensor with |v| ≥ |w|

    By channel, each group loses the channels that its readers need least, and `shrink` can then
    remove them. A model's outputs never lose a channel.

    Args:
        model: Any module. It is left as it is.
        sparsity: The share to remove, from 0 to 1: of the covered weights or blocks, or of each
            group's channels.
        by: `"weight"`; `"block"`, for four neighbouring inputs of one output, in all but embedding
            tables; or the result of `channels`. `"filter"` finds the channels itself, on the
            first batch of `data`. Only a `Sequential` that starts with a `Linear` needs none.
        data: Batches of typical inputs, which are read once. A batch is the input, a sequence that
            starts with it, or a dict of keyword arguments. A random sample of bounded size is used.
        uniform: Give every covered tensor the same level.
        refit: If false, prune by magnitude, and use `data` only to correct BatchNorm's statistics.
        min_size: Matrices with no more entries than this are left as they are. By channel, so are
            groups with no more weights than this.
        exclude: What is left too: names, glob patterns, layer classes, layers or parameters.
        seed: Decides the sample.
        progress: Whether to show a bar. By default it shows in a terminal or a notebook.

    Raises:
        ValueError: The input of a BatchNorm layer changes, and there is no `data`.

    Examples:
        >>> pruned = wf.prune(nn.Linear(100, 100), 0.95, data=torch.randn(500, 100).split(50))
        >>> int(pruned.weight.count_nonzero())
        500
    """
    check_model(model)
    level, exclude = UNIT.check("sparsity", sparsity), as_parts(exclude)
    with (
        seeded(seed, model),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        if is_by_channel(by):
            example, data = (None, None) if data is None else peek(data)
            channels, weights = covered_channels(model, by, example, min_size, exclude)
            cut = _Cut(level, list(weights), channels=channels)
        else:
            weights = dict(covered(model, min_size=min_size, exclude=exclude))
            axes = _block_axes(model, weights) if by == "block" else None
            cut = _Cut(level, list(axes or weights), uniform, axes)
        check_finite(weights)

        plain = working_copy(model)
        cut.by_magnitude(named_tensors(plain))
        changed = _changed(model, plain, cut.names)
        if data is None or not refit or not changed:
            settle_statistics(model, plain, changed, data)
            return plain
        with tqdm(leave=False, disable=None if progress is None else not progress) as bar:
            return _refitted(model, plain, cut, data, exclude, bar)


@dataclass(frozen=True)
class _Cut:
    """What is to be removed from the tensors of these names. It goes by weight, if by no other."""

    level: float
    names: list[str]
    uniform: bool = False
    block_axes: dict[str, int] | None = None
    channels: Channels | None = None

    def by_magnitude(self, tensors: Mapping[str, Tensor]) -> None:
        if self.channels is not None:
            self.channels.zero_weakest({name: tensors[name] for name in self.names}, self.level)
            return
        for pool in [[name] for name in self.names] if self.uniform else [self.names]:
            if self.block_axes:
                zero_smallest_blocks({tensors[n]: self.block_axes[n] for n in pool}, self.level)
            else:
                zero_smallest([tensors[name] for name in pool], self.level)


def _block_axes(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, int]:
    known = matrices(model)
    axes = {n: input_axis(known[w]) for n, w in weights.items() if known[w].kind != Kind.EMBEDDING}
    if not axes:
        raise ValueError("Nothing to compress: by='block' leaves embedding tables as they are.")
    return axes


def _changed(model: nn.Module, pruned: nn.Module, names: Sequence[str]) -> set[Tensor]:
    """Return the model's weights that differ in the pruned copy."""
    before, after = named_tensors(model), named_tensors(pruned)
    return {before[name] for name in names if not torch.equal(before[name], after[name])}


def _refitted(
    model: Model, plain: Model, cut: _Cut, data: Iterable[Any], exclude: Excluded, bar: tqdm
) -> Model:
    """Return the reconstructed model, or `plain` if that stays nearer to the dense one."""
    dense = working_copy(model)  # Runs may leave traces, so they are made on copies.
    tensors, known = named_tensors(dense), matrices(dense)
    tables = {weight for weight in known if known[weight].kind is Kind.EMBEDDING}
    weights = {tensors[name] for name in cut.names} - tables
    left_out = excluded(exclude, model=model)
    spared = {tensors[name] for name, weight in model.named_parameters() if weight in left_out}

    sample = draw_sample(dense, data, weights)
    batches = [(example,) for example in sample.fitting]
    fitted = working_copy(plain if cut.channels is None else model)
    settle_statistics(model, plain, _changed(model, plain, cut.names), batches)
    if not sample.held_out:
        return plain
    reconstruction = Reconstruction(dense, sample, weights, spared, bar)
    if cut.channels is not None:
        reconstruction.prune_channels(fitted, cut.channels, cut.names, cut.level)
    else:
        axes = {tensors[name]: axis for name, axis in (cut.block_axes or {}).items()}
        reconstruction.prune(fitted, axes or None, cut.uniform)

    candidates = [fitted, plain]
    # A fit keeps BatchNorm's statistics right. A weight that was pruned without one may not.
    unfitted = {tensors[name] for name in cut.names} - {m.weight.base for m in reconstruction.maps}
    if unfitted and batch_norm.norms(model):
        candidates.append(settled := working_copy(fitted))
        settle_statistics(model, settled, _changed(model, settled, cut.names), batches)
    distances = _distances(dense, candidates, sample.held_out)
    return candidates[distances.index(min(distances))]


def _distances(
    dense: nn.Module, candidates: Sequence[nn.Module], examples: Sequence[Example]
) -> list[float]:
    """Return each candidate's divergence from the dense model, summed over rows.

    Outputs that are integers, or whose shapes depend on the weights, cannot be compared. Then all
    candidates are at 0, and the first wins.
    """

    def predicted(model: nn.Module, example: Example) -> list[Tensor]:
        with keeping_state(model), probing(model):
            return [tensor.clone() for tensor in predictions(call(model, example))]

    totals = [0.0] * len(candidates)
    for example in examples:
        expected = predicted(dense, example)
        found = [predicted(candidate, example) for candidate in candidates]
        if all([x.shape for x in own] == [x.shape for x in expected] for own in found):
            for number, own in enumerate(found):
                pairs = paired_rows(own, expected, example)
                totals[number] += sum(len(a) * float(divergence(a, b)) for a, b in pairs if len(a))
    return [math.inf if math.isnan(total) else total for total in totals]
