"""The options that are not a rule's own, and their plain form in `param_groups`."""

import difflib
import json
from collections.abc import Collection
from dataclasses import asdict
from typing import Any, Literal, TypeAlias, TypedDict

import torch

from wolfling.ranges import NON_NEGATIVE, Range, check_choice
from wolfling.rules.options import FLAG, Option, Static, choice
from wolfling.rules.sensitivity import GradientSensitive
from wolfling.sets import ConvexSet
from wolfling.sets.registry import from_text, to_text
from wolfling.sparsity import Sparsity, records

Group: TypeAlias = dict[str, Any]
Rate: TypeAlias = float | torch.Tensor
Betas: TypeAlias = tuple[Rate, Rate]


class EngineOptions(TypedDict, total=False):
    """The keywords that every optimizer takes, in its constructor or in a parameter group.

    A group also takes `lr_multiple`, which sets its rate to a multiple of the optimizer's, and
    `rule`, the class of another optimizer whose rule steps that group.

    Attributes:
        sparsity: Train the weights to a share of zeros. See [`Sparsity`][wolfling.Sparsity].
            `"fixed"` keeps the zeros that the large matrices already have, and trains the rest.
        max_grad_norm: Clip the gradients as `clip_grad_norm_` would, by their norm over all the
            groups that set this. The gradients themselves stay as they are.
        ema: Keep a moving average of the weights with this decay, such as 0.999, for
            [`averaged`][wolfling.Optimizer.averaged].
        constraint: The set that each tensor is kept in.
        method: How it is kept there: by a `"frank-wolfe"` step, the default, or by `"project"`.
        metric: `"adaptive"` measures the constrained step with the rule's preconditioner, and
            `"euclidean"` without it. By default the set chooses.
        state_dtype: `torch.bfloat16` or `torch.int8` for low-precision state. The default,
            `torch.float32`, means full precision, which for float64 weights is float64.
        backend: `"auto"` fuses wherever it can on the CPU. `"triton"` fuses on CUDA too, with
            kernels that have yet to run on a real GPU. `"torch"` forces torch's multi-tensor
            operations, and `"eager"` the slow reference, which takes one tensor at a time.
    """

    sparsity: Sparsity | Literal["fixed"] | None
    max_grad_norm: float | None
    ema: float | None
    constraint: ConvexSet | None
    method: Literal["frank-wolfe", "project"]
    metric: Literal["adaptive", "euclidean"] | None
    state_dtype: torch.dtype
    backend: Literal["auto", "torch", "triton", "eager"]


class SharedOptions(EngineOptions, total=False):
    """`EngineOptions`, and the factor for the optimizers that do not have it built in.

    Attributes:
        sensitivity: Scale each move by the gradient-sensitive factor.
    """

    sensitivity: GradientSensitive | None


def described(example: str) -> Static:
    """Declare an option that is None or an object, which the group holds as JSON text."""

    def check(name: str, value: Any) -> str | None:
        if value is not None and not (isinstance(value, str) and value.startswith('{"')):
            raise ValueError(f"{name} must be None or like wf.{example}, not {value!r}")
        return value

    return Static(check)


def _check_unsupported(name: str, value: Any) -> bool:
    if check_choice(name, value, (False, True)):
        raise ValueError(f"{name}=True is not supported: use torch.optim for it")
    return False


COMMON: dict[str, Option] = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE, "maximize": FLAG}
"""What every rule's constructor lists."""

SHARED: dict[str, tuple[Any, Option]] = {
    "rule": (None, Static(lambda name, value: value)),
    "sparsity": (None, Static(records.check)),
    "max_grad_norm": (None, Range(0, ends="(]")),
    "ema": (None, Range(0, 1, "()")),
    "sensitivity": (None, described("GradientSensitive()")),
    "constraint": (None, described("Box()")),
    "method": ("frank-wolfe", choice("frank-wolfe", "project")),
    "metric": (None, choice(None, "adaptive", "euclidean")),
    "state_dtype": ("float32", choice("float32", "bfloat16", "int8")),
    "backend": ("auto", choice("auto", "torch", "triton", "eager")),
}
"""The default and the type of each option that every optimizer takes."""

SHARED_DEFAULTS = {name: default for name, (default, _) in SHARED.items()}


def torch_only(*names: str) -> dict[str, Option]:
    """Declare `foreach`, `differentiable` and these others of torch's ways to run a step."""
    ignored, refused = Static(lambda name, value: None), Static(_check_unsupported)
    return {
        name: ignored if name in ("foreach", "fused") else refused
        for name in ("foreach", "differentiable", *names)
    }


def serialise(group: Group, before: str | None = None) -> None:
    """Replace sets, factors and dtypes by text, so that `group` can be saved without pickle.

    Args:
        before: The text of the group's last set, which is kept if the new set is equal.
    """
    if isinstance(constraint := group.get("constraint"), ConvexSet):
        is_same = before is not None and from_text(before) == constraint
        group["constraint"] = before if is_same else to_text(constraint)
    if isinstance(factor := group.get("sensitivity"), GradientSensitive):
        group["sensitivity"] = json.dumps(asdict(factor))
    if isinstance(dtype := group.get("state_dtype"), torch.dtype):
        group["state_dtype"] = str(dtype).removeprefix("torch.")


def factor_of(text: str) -> GradientSensitive:
    return GradientSensitive(**json.loads(text))


def check_spelling(group: Group, known: Collection[str]) -> None:
    """Refuse a key that is almost an option. Any other belongs to a scheduler or the user."""
    for key in map(str, group.keys() - {*known, "params"}):
        if key[-1:].isdigit():  # Such as beta1, which is no slip for betas.
            continue
        near = [n for n in known if abs(len(n) - len(key)) <= 2 and n not in key.split("_")]
        for meant in difflib.get_close_matches(key.lower(), near, n=1, cutoff=0.8):
            raise ValueError(
                f"unknown option {key!r} in a parameter group: did you mean {meant!r}?"
            )
