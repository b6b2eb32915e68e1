"""The operations that rules, sets and methods are written in.

Code built from Python's operators and these functions runs as it stands on floats and tensors.
Given `Traced` values it records a graph instead, from which every back end works.
"""

from wolfling.ops.barriers import call_torch, collect, count_of, dot, norm, peak, sample, topk_stats
from wolfling.ops.elementwise import (
    cbrt,
    clamp,
    exp2,
    from_bits,
    lerp,
    log2,
    maximum,
    minimum,
    number,
    ratio,
    sign,
    single,
    sqrt,
    to_bits,
    to_count,
    where,
)
from wolfling.ops.tracing import TraceError, Value

__all__ = [
    "TraceError",
    "Value",
    "call_torch",
    "cbrt",
    "clamp",
    "collect",
    "count_of",
    "dot",
    "exp2",
    "from_bits",
    "lerp",
    "log2",
    "maximum",
    "minimum",
    "norm",
    "number",
    "peak",
    "ratio",
    "sample",
    "sign",
    "single",
    "sqrt",
    "to_bits",
    "to_count",
    "topk_stats",
    "where",
]
