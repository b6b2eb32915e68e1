"""Muon: momentum, replaced by its polar factor. Whatever is not a matrix takes AdamW's move."""

import math
from functools import partial
from typing import Any

from wolfling.linalg import NewtonSchulz, Quintic, orthogonalize
from wolfling.ops import Value, call_torch, lerp, where
from wolfling.ranges import BELOW_ONE, NON_NEGATIVE, Range
from wolfling.rules.base import SIGNED, Move, Options, State, rule
from wolfling.rules.classic import MOMENTS, adam
from wolfling.rules.options import FLAG, Option, Static, choice, integer

NEGLIGIBLE = 1e-18
"""Products of smaller numbers are denormal, which many CPUs multiply a hundred times slower."""


def original_gain(rows: int, columns: int) -> float:
    return math.sqrt(max(1, rows / columns))


def adamw_gain(rows: int, columns: int) -> float:
    """Gives the move's entries a root mean square of 0.2·lr, about what AdamW's have."""
    return 0.2 * math.sqrt(max(rows, columns))


GAINS = {"match_rms_adamw": adamw_gain, "original": original_gain, None: original_gain}


def _check_coefficients(name: str, value: Any) -> Quintic:
    if not (isinstance(value, tuple | list) and len(value) == 3):
        raise ValueError(f"{name} must be three numbers, not {value!r}")
    a, b, c = (float(Range(-math.inf, ends="()").check(name, number)) for number in value)
    return a, b, c


def _check_block_rows(name: str, value: Any) -> Any:
    return None if value is None else integer(1, 2**31).check(name, value)


OPTIONS: dict[str, Option] = {
    "momentum": BELOW_ONE,
    "nesterov": FLAG,
    "ns_coefficients": Static(_check_coefficients),
    "eps": Static(NON_NEGATIVE.check),
    "ns_steps": integer(1, 99),
    "adjust_lr_fn": choice(*GAINS),
    "beta2": BELOW_ONE,
    "block_rows": Static(_check_block_rows),
    "use_muon": FLAG,
}


@rule(state=MOMENTS, options=OPTIONS, decouples_decay=True, second_moment="exp_avg_sq")
def adamw_part(g: Value, s: State, o: Options) -> Move:
    return adam.move(g, s, Options(**vars(o), beta1=o.momentum, amsgrad=False))


@rule(
    state={"momentum_buffer": SIGNED, **MOMENTS},
    options=OPTIONS,
    decouples_decay=True,
    for_vectors=adamw_part,
)
def muon(g: Value, s: State, o: Options) -> Move:
    if not o.use_muon:
        return adamw_part.move(g, s, o)
    s["momentum_buffer"] = m = lerp(s["momentum_buffer"], g, 1 - o.momentum)
    u = lerp(g, m, o.momentum) if o.nesterov else m
    method = NewtonSchulz((o.ns_coefficients,) * o.ns_steps, max(o.eps, NEGLIGIBLE), rough=True)
    polar = partial(
        orthogonalize,
        method=method,
        block_rows=o.block_rows,
        gain=GAINS[o.adjust_lr_fn],
        transposed_groups=vars(o).get("transposed_groups", 0),  # Only some tensors have it.
    )
    return Move(-o.lr * call_torch(polar, where(abs(u) < NEGLIGIBLE, 0.0, u), batched=True))
