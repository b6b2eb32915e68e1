"""The running statistics of a compressed model, which are those of the dense one until renewed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress.copies import working_copy
from wolfling.compress.examples import Example, call, probing
from wolfling.compress.guessing import guess_example

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def settle_statistics(
    original: nn.Module, changed: nn.Module, examples: Iterable[Example] | None
) -> None:
    """Recompute the running statistics of `changed` on examples, or check that they still hold."""
    if not (norms := _norms(changed)):
        return
    if examples is not None:
        _recompute(changed, norms, examples)
    elif stale := _first_stale(original, changed):
        raise ValueError(
            f"Compression may change what {stale} receives, and stale running statistics spoil "
            "a model. Pass data=, some batches of training data, to recompute them."
        )


def _norms(model: nn.Module) -> dict[str, Any]:
    """Find BatchNorm and its kin, frozen and home-made ones too."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if all(torch.is_tensor(getattr(layer, key, 0)) for key in ("running_mean", "running_var"))
    }


@contextmanager
def _before_each(norms: dict[str, Any], action: Any) -> Iterator[None]:
    """Call `action(name, input)` before each of these layers runs."""
    with ExitStack() as hooks:
        for name, layer in norms.items():

            def hook(_: Any, args: Any, kwargs: Any, name: str = name) -> None:
                action(name, [*args, *kwargs.values()][0])

            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _recompute(model: nn.Module, norms: dict[str, Any], examples: Iterable[Example]) -> None:
    """Replace the statistics by their means over the batches, weighted by the batches' sizes.

    Each batch is normalised by its own statistics, as in training. Unlike
    `torch.optim.swa_utils.update_bn`, this keeps dropout off, as it is at inference.
    """
    sums: dict[str, Any] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    reached = set()

    def measure(name: str, x: Tensor) -> None:
        layer, x = norms[name], x.to(torch.promote_types(x.dtype, torch.float32))
        reached.add(name)
        size = layer.running_mean.numel()
        if x.shape[1:2] != (size,) or any(p.numel() > size for p in layer.parameters()):
            raise ValueError(
                f"{name} has running statistics that are not those of its input's channels, so "
                "they cannot be recomputed. Keep them in a BatchNorm layer of their own."
            )
        dims = [*(() if isinstance(layer, _INSTANCE_NORMS) else (0,)), *range(2, x.ndim)]
        if x.numel() > x.shape[1]:  # One value has no variance.
            moments = torch.stack(torch.var_mean(x, dims)).view(2, -1, x.shape[1]).mean(1)
            sums[name] += len(x) * moments.cpu().double()
            counts[name] += len(x)
            _set(layer, moments)

    example = None
    with _before_each(norms, measure):
        for example in examples:  # A loader shuffles and augments with the caller's generator.
            with probing(model):
                call(model, example)
    if example is None:
        raise ValueError("data holds no batches, so BatchNorm statistics cannot be recomputed.")
    for name in reached:
        if not counts[name]:
            raise ValueError(f"{name} needs batches of more than one example in data.")
        if not sums[name].isfinite().all():
            raise ValueError(f"data gives {name} values that are NaN or infinite.")
        _set(norms[name], sums[name] / counts[name])
    trained = [name for name in norms if getattr(norms[name], "num_batches_tracked", 0)]
    if missed := [name for name in trained if name not in reached]:
        in_training = _inputs(model, example, training=True)  # As an auxiliary head is.
        for name in missed:
            if name not in in_training:
                raise ValueError(
                    f"No batch in data reaches {name}, so its statistics cannot be recomputed. "
                    "Add batches that do, or delete the layer if it is not in use."
                )


def _set(layer: Any, moments: Tensor) -> None:
    for target, values in zip((layer.running_var, layer.running_mean), moments, strict=True):
        target.detach().copy_(values.view(target.shape))


def _first_stale(original: nn.Module, changed: nn.Module) -> str | None:
    """Name a layer with statistics whose input is not known to be what it was."""
    before, after = (dict(model.named_parameters()) for model in (original, changed))
    if before.keys() == after.keys() and all(torch.equal(p, after[n]) for n, p in before.items()):
        return None
    example = guess_example(original)
    old, new = (_inputs(model, example) for model in (original, changed))
    for name, layer in _norms(changed).items():
        if any(p.ndim > 1 for p in layer.parameters()):  # It may normalise its own products.
            return name
        if not old.get(name) or not all(map(torch.equal, old[name], new.get(name, ()))):
            return name
    return None


def _inputs(
    model: nn.Module, example: Example | None, training: bool = False
) -> dict[str, list[Tensor]]:
    """Return what each layer with statistics receives, as far as the model runs."""
    inputs = defaultdict(list)
    model = working_copy(model)
    with (
        suppress(Exception),
        probing(model, training),
        _before_each(_norms(model), lambda name, x: inputs[name].append(x.clone())),
    ):
        if example is not None:
            call(model, example)
    return inputs
