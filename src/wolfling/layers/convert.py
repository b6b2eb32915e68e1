"""`to_sparse`, which decides layer by layer."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from wolfling import jit
from wolfling.compress.coverage import check_model
from wolfling.layers.attention import SplitAttention
from wolfling.layers.baking import bake_weights
from wolfling.layers.folding import fold_norms
from wolfling.layers.layers import ChannelsLastMaxPool
from wolfling.layers.loading import match_layers
from wolfling.layers.observation import Usage, observe
from wolfling.layers.surgery import Surgery, is_attention, is_max_pool, sparse_class
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import Example, call, probing

_WORTH_TIMING = 0.4  # With fewer zeros, the nonzeros and their indices outweigh the dense weight.
_MARGIN = 0.9  # A layer must save a tenth of its time, so that noise does not decide.
_ALL_DENSE = (
    "to_sparse left every layer dense, as none runs faster without its zeros on this example. "
    "Sparse kernels need most of a layer's weights to be zero: prune the model first, or further."
)


def to_sparse(model: Model, example: Example, *, min_sparsity: float | None = None) -> Model:
    """Return a copy of a pruned model that skips its zeros, for inference on the CPU.

    `nn.Linear`, Hugging Face's `Conv1D`, the projections of `nn.MultiheadAttention`, `nn.Conv1d`
    and `nn.Conv2d` become layers that hold only their nonzeros and run on generated kernels.
    BatchNorm is folded into the layer before it. Each layer is timed on the example, and stays
    dense unless the kernel is faster. The copy takes inputs of any size, and `print` shows which of
    its layers are sparse.

    Args:
        model: A float32 model on the CPU. It is not changed.
        example: A typical input: a tensor, a tuple of arguments or a dict of keyword arguments.
        min_sparsity: Convert exactly the layers with at least this share of zeros, and time
            nothing. The result is then the same on every machine and in every run.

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
        copy = working_copy(model).eval()
        with probing(copy):
            bake_weights(copy)
            run = partial(call, copy.requires_grad_(False), example)
            usage = observe(copy, run)
            fold_norms(usage)
            if min_sparsity is not None:
                surgery = _convert(usage, min_sparsity, timed=False)
                surgery.leave_fused_paths(copy)
                surgery.commit()
            elif jit.available() and not _convert_where_faster(copy, usage, run):
                warnings.warn(_ALL_DENSE, stacklevel=2)
    copy.register_load_state_dict_pre_hook(match_layers)
    return copy


def _check(model: nn.Module, min_sparsity: float | None) -> None:
    check_model(model)
    if min_sparsity is not None and not 0 <= min_sparsity <= 1:
        raise ValueError(f"min_sparsity must be between 0 and 1, not {min_sparsity}.")
    for name, weight in model.named_parameters():
        if not weight.is_cpu or (weight.is_floating_point() and weight.dtype != torch.float32):
            raise TypeError(
                f"Sparse kernels run in float32 on the CPU, and {name} is {weight.dtype} on "
                f"{weight.device}. Pass model.to('cpu', torch.float32)."
            )


def _convert_where_faster(
    model: nn.Module, usage: Mapping[nn.Module, Usage], run: Callable[[], object]
) -> int:
    """Return how many layers were replaced. If that cost a fused path, the whole must gain too."""
    surgery = _convert(usage, _WORTH_TIMING, timed=True)
    if surgery.leave_fused_paths(model) and not _is_faster(run, partial(_run_undone, surgery, run)):
        surgery.undo()
    return surgery.commit()


def _convert(usage: Mapping[nn.Module, Usage], level: float, timed: bool) -> Surgery:
    """Replace the layers that have `level` zeros and, if `timed`, are faster for it."""
    surgery = Surgery()
    for layer, used in usage.items():
        if timed and is_max_pool(layer):
            new: nn.Module | None = ChannelsLastMaxPool(layer)  # type: ignore[arg-type]
        else:
            new = None if used.exposed else _sparse_version(layer, level)
        if not new:
            continue
        if not timed or _is_faster(partial(_replay, new, used), partial(_replay, layer, used)):
            surgery.replace(layer, new)
    return surgery


def _sparse_version(layer: Any, level: float) -> nn.Module | None:
    if is_attention(layer):
        split = SplitAttention(layer)
        versions = {name: _sparse_version(child, level) for name, child in split.named_children()}
        for name, version in versions.items():
            setattr(split, name, version or getattr(split, name))
        return split if any(versions.values()) else None
    if (kind := sparse_class(layer)) and layer.weight.numel():
        zeros = layer.weight.numel() - int(layer.weight.count_nonzero())
        return kind(layer) if zeros / layer.weight.numel() >= level else None
    return None


def _replay(layer: nn.Module, used: Usage) -> None:
    for args, kwargs in used.calls:
        layer.forward(*args, **kwargs)


def _run_undone(surgery: Surgery, run: Callable[[], object]) -> None:
    surgery.toggle()
    run()
    surgery.toggle()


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
