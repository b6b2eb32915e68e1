"""`to_sparse`, which finds the layers that gain, and checks the result."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Generic

import torch
from torch import nn

from wolfling import jit
from wolfling.layers import candidates
from wolfling.layers.baking import bake_weights
from wolfling.layers.candidates import Candidate
from wolfling.layers.sparse_copy import densify, equip
from wolfling.model.comparing import difference, outputs_of, tolerance_for
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import Example, call, probing
from wolfling.model.fused_paths import leave_fused_paths
from wolfling.model.observing import Arguments, Usage, observe, watching_calls
from wolfling.model.state import keeping_state
from wolfling.model.tensors import check_model

_MARGIN = 0.9  # A layer must save a tenth of its time, so that noise does not decide.
_NONE_FASTER = (
    "to_sparse left every layer dense, as none runs faster without its zeros on this example. "
    "Sparse kernels need most of a layer's weights to be zero: prune the model first, or further."
)
_NONE_SAME = (
    "to_sparse left every layer dense, as the model gave other outputs with any of them sparse. "
    "Its forward may test the classes of its layers, or draw random numbers outside torch."
)


def to_sparse(model: Model, example: Example, *, min_sparsity: float | None = None) -> Model:
    """Return a copy of a pruned model that skips its zeros, to run or to train on the CPU.

    `nn.Linear`, Hugging Face's `Conv1D`, the projections of `nn.MultiheadAttention`, `nn.Conv1d`
    and `nn.Conv2d` become layers that hold only their nonzeros and run on generated kernels. Each
    is timed on the example, and stays dense unless the kernel is faster. So does a layer with which
    the copy's outputs would differ. Large embeddings become sparse too, to save memory.

    The copy takes inputs of any size, and `print` shows which of its layers are sparse. It comes in
    evaluation mode. Any optimizer can train it, and its pruned weights then keep their zeros, in
    the dense layers too. [`to_dense`][wolfling.to_dense] turns it back into ordinary layers.

    Args:
        model: A float32 model on the CPU. It is not changed.
        example: A typical input: a tensor, a tuple of arguments or a dict of keyword arguments.
        min_sparsity: Convert the layers with at least this share of zeros, and time nothing. The
            result is then the same on every machine and in every run.

    Examples:
        >>> model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
        >>> pruned, x = wf.prune(model, 0.95), torch.randn(64, 512)
        >>> fast = wf.to_sparse(pruned, x, min_sparsity=0.9)
        >>> type(fast[0]).__name__
        'SparseLinear'
        >>> torch.allclose(fast(x), pruned(x), atol=1e-5)
        True
    """
    _check(model, min_sparsity)
    with torch.inference_mode(False):
        conversion = _Conversion(model, example, min_sparsity)
        wanted = conversion.choose()
        chosen = conversion.keep_harmless(wanted)
        if wanted and not chosen:
            warnings.warn(_NONE_SAME, stacklevel=2)
        copy = conversion.build(chosen)
        leave_fused_paths(copy)
        equip(copy)
    return copy


def _check(model: nn.Module, min_sparsity: float | None) -> None:
    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("TorchScript's layers cannot be replaced. Pass the model before scripting.")
    if min_sparsity is not None and not 0 <= min_sparsity <= 1:
        raise ValueError(f"min_sparsity must be between 0 and 1, not {min_sparsity}.")
    for name, weight in model.named_parameters():
        if not weight.is_cpu or (weight.is_floating_point() and weight.dtype != torch.float32):
            raise TypeError(
                f"Sparse kernels run in float32 on the CPU, and {name} is {weight.dtype} on "
                f"{weight.device}. Pass model.to('cpu', torch.float32)."
            )


class _Conversion(Generic[Model]):
    """Every trial runs a new copy, as a run may leave its mark on a model's state."""

    def __init__(self, model: Model, example: Example, min_sparsity: float | None) -> None:
        self.model, self.example, self.is_timed = model, example, min_sparsity is None
        self.level = candidates.WORTH_TRYING if min_sparsity is None else min_sparsity
        self.autocast: dict[nn.Module, torch.dtype] = {}
        """The layers that the model's own code runs under autocast, and to which type."""

    def build(self, chosen: list[Candidate]) -> Model:
        copy = working_copy(self.model).eval()
        densify(copy)
        bake_weights(copy)
        candidates.apply(copy, chosen, self.level)
        return copy

    def choose(self) -> list[Candidate]:
        """Return the layers that have enough zeros and, if they are timed, are faster for it."""
        dense = self.build([])
        layers = {layer for layer in dense.modules() if candidates.may_change(layer)}
        with probing(dense), keeping_state(dense), watching_calls(layers, self._note_autocast):
            run = partial(call, dense, self.example)
            usage = observe(dense, run, keep_calls_of=layers if self.is_timed else ())
        pruned = list(candidates.pruned_layers(dense, usage, self.level))
        if not self.is_timed:
            return pruned
        if not jit.available():
            return []

        tables = [names for names in pruned if candidates.are_tables(dense, names)]
        products = [names for names in pruned if names not in tables]
        faster = self._keep_faster(products + candidates.pools(dense, usage), dense, usage)
        if set(products).isdisjoint(faster):
            warnings.warn(_NONE_FASTER, stacklevel=3)
        return tables + faster

    def _keep_faster(
        self, wanted: list[Candidate], dense: nn.Module, usage: Mapping[nn.Module, Usage]
    ) -> list[Candidate]:
        """Time each change on the calls that its layers received."""
        sparse = self.build(wanted)

        def replay(model: nn.Module, names: Candidate) -> None:
            for name in names:
                original = dense.get_submodule(name)
                dtype = self.autocast.get(original)
                _replay(model.get_submodule(name), usage[original].calls, dtype)

        with probing(dense):
            faster = [
                names
                for names in wanted
                if _is_faster(partial(replay, sparse, names), partial(replay, dense, names))
            ]
        return faster if self._gains_in_all(faster, dense) else []

    def _note_autocast(self, layer: nn.Module, _: Arguments) -> None:
        if torch.is_autocast_enabled("cpu"):
            self.autocast[layer] = torch.get_autocast_dtype("cpu")

    def _gains_in_all(self, chosen: list[Candidate], dense: nn.Module) -> bool:
        """If sparse layers cost a transformer its fused path, the whole model must gain too."""
        if not any(isinstance(layer, nn.TransformerEncoderLayer) for layer in dense.modules()):
            return True
        sparse = self.build(self.keep_harmless(chosen))
        if not leave_fused_paths(sparse):
            return True
        return _is_faster(*(partial(outputs_of, model, self.example) for model in (sparse, dense)))

    def keep_harmless(self, wanted: list[Candidate]) -> list[Candidate]:
        """Find by bisection the changes that, together, leave the example's outputs as they are."""
        expected = outputs_of(working_copy(self.model).eval(), self.example)
        for_autocast = (torch.finfo(dtype).eps ** 0.5 for dtype in self.autocast.values())
        tolerance = max([tolerance_for(self.model), *for_autocast])
        accepted: list[Candidate] = []
        pending = [wanted] if wanted else []
        while pending:
            trial = pending.pop()
            leave_fused_paths(copy := self.build(accepted + trial))
            try:
                is_same = not difference(expected, outputs_of(copy, self.example), tolerance)
            except Exception:  # A model's code may fail in any way on a layer of another class.
                is_same = False
            if is_same:
                accepted += trial
            elif half := len(trial) // 2:
                pending += [trial[half:], trial[:half]]
        return accepted


def _replay(layer: nn.Module, calls: list[Arguments], autocast: torch.dtype | None) -> None:
    if autocast:
        with torch.autocast("cpu", autocast):
            _replay(layer, calls, None)
        return
    for args, kwargs in calls:
        layer.forward(*args, **kwargs)


def _is_faster(new: Callable[[], object], old: Callable[[], object]) -> bool:
    """Compare the best of some alternating runs, and stop as soon as the answer is plain."""
    new()  # The first call lays the nonzeros out.
    best, spent = [math.inf, math.inf], 0.0
    for done in range(1, 31):
        for index, work in enumerate((new, old)):
            began = perf_counter()
            work()
            spent += (seconds := perf_counter() - began)
            best[index] = min(best[index], seconds)
        if done >= 3 and (spent > 0.05 or best[0] < 0.5 * best[1]):
            break
    return best[0] < _MARGIN * best[1]
