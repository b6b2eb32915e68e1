"""Any rule gives, on every back end, what its code gives on tensors, or is refused by name."""

import math
import operator
import random
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support import noise
from torch import nn

import wolfling as wf
from wolfling import ops
from wolfling.ops.table import PRIMITIVES
from wolfling.ranges import NON_NEGATIVE
from wolfling.rules.base import SCALAR, SIGNED, Move, Options, rule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The Triton interpreter's NumPy.
INTERPRETS = find_spec("triton") and not torch.cuda.is_available()
BACKENDS = ["auto", "torch", "eager", *["triton"] * bool(INTERPRETS)]
EXTREMES = [0, -0.0, 1, -1, 100, -200, 1e30, -1e-30, math.inf, -math.inf, math.nan]


def optimizer_of(move, params, **options):
    declare = rule(state={"field": SIGNED, "number": SCALAR}, options={"factor": NON_NEGATIVE})

    class Custom(wf.Optimizer):
        rule = declare(move)

    return Custom(params, lr=0.5, factor=1.5, **options)


def bits(function):
    return lambda *reals: ops.from_bits(function(*map(ops.to_bits, reals)) & -0x40000001)


def chosen_by(test):
    return lambda a, b, c: ops.where(test(a, b), c, a)


# Each takes reals and gives one. Between them they use every primitive.
FORMS = [
    *(operator.neg, abs, ops.sqrt, ops.cbrt, ops.exp2, ops.log2, ops.sign),
    *(lambda a, power=power: a**power for power in (2, 3, -1, 0.5, 0, 5, 1.5)),
    *(operator.add, operator.sub, operator.mul, operator.truediv, ops.ratio),
    *(ops.minimum, ops.maximum, ops.clamp, ops.lerp, lambda a: 2.5**a),
    *map(chosen_by, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)),
    chosen_by(lambda a, b: (b > 0) & ~(a > 0)),
    chosen_by(lambda a, b: ((a > 0) ^ (b > 1)) | (a < -1)),
    lambda a, b: a * (b >= 0),
    lambda a: ops.where(a > 0, 0.1, -3),
    lambda a, b: a + 0.25 * b,
    lambda a, b, c: a + 3 * b * c,
    lambda a, b, c: a + 3 * b / c,
]
ON_INPUTS = [  # These show the last bit, so they are only given exact values.
    lambda a: bits(lambda i: (i >> 3) << 3)(a),
    lambda a, b: bits(lambda i, j: ops.maximum(i ^ j, abs(-i) + 7) - (~j | 5) * 3)(a, b),
]
WHOLE = [
    lambda a, b: a * ops.dot(a, b),
    lambda a: a + ops.peak(a)[0],
    lambda a: a - ops.topk_stats(a, 0.3)[0],
    lambda a, b: ops.call_torch(lambda x, y: x.flip(0) + y, a, b),
    lambda a: ops.call_torch(lambda xs, c: [c * x.cumsum(0) for x in xs], a, 0.5, batched=True),
]


def arity(form):
    known = {operator.neg: 1, abs: 1}
    if code := getattr(form, "__code__", None):
        return code.co_argcount - len(form.__defaults__ or ())
    return known.get(form, 2)


def random_rule(seed, forms):
    """The first operand of each form is per-weight, and the others may be single numbers."""

    def move(g, s, o):
        draw, x = random.Random(seed), s["weight"]
        fields = [g, x, s["field"], ON_INPUTS[0](g), ON_INPUTS[1](g, abs(g))][: 3 + 2 * (seed % 2)]
        numbers = [o.lr, o.factor * s["number"] - 1, ops.sqrt(o.factor), 2, -0.75, s.count / 100]
        for form in forms:
            others = fields if form in WHOLE else fields + numbers
            rest = [draw.choice(others) for _ in range(arity(form) - 1)]
            fields.append(form(draw.choice(fields), *rest))
        s["number"] = ops.where(s["number"] < 1, o.factor, 2.0)
        outputs = fields[-len(forms) :]
        for place, output in enumerate(outputs):  # Each entry shows one of the values.
            outputs[0] = ops.where(x == (place - 2) / 4, output, outputs[0])
        s["field"] = outputs[0]
        return Move(0 * o.lr)

    return move


class Direct(dict):
    """State for running a rule as it stands, with no tracing."""

    @property
    def count(self):
        return self["weight"].numel()


@pytest.mark.parametrize("seed", range(2 * len(FORMS) // 4))
def test_a_random_rule_gives_what_its_code_gives(seed):
    forms = [FORMS[(4 * seed + place) % len(FORMS)] for place in range(4)]
    is_separable = seed % 3 > 0
    forms.insert(2, random.Random(seed).choice(FORMS) if is_separable else WHOLE[seed // 3 % 5])
    move, dtype = random_rule(seed, forms), torch.float64 if seed % 5 == 4 else torch.float32
    x = (torch.arange(605) % 5 - 2) / 4
    g, held = (16 * noise(605, seed)).round() / 8, (16 * noise(605, seed + 99)).round() / 8
    if is_separable:
        g[:55] = torch.tensor(EXTREMES).repeat_interleave(5)
        held[30:85] = torch.tensor(EXTREMES).repeat_interleave(5)

    def direct(dtype, nudge=0.0):
        state = Direct(weight=x.to(dtype), field=held.to(dtype) * (1 + nudge), number=0.0)
        move(g.to(dtype), state, Options(lr=0.5, factor=1.5))
        return state["field"].double()

    def close(one, other):
        return torch.isclose(one, other, rtol=2e-4, atol=2e-5, equal_nan=True)

    expected = direct(dtype)
    is_stable = close(direct(torch.float32), direct(torch.float64))
    is_stable &= close(direct(torch.float64, 1e-6), direct(torch.float64))
    assert is_stable.float().mean() > 0.6
    for backend in BACKENDS:
        param = nn.Parameter(x.to(dtype, copy=True))
        optimizer, param.grad = optimizer_of(move, [param], backend=backend), g.to(dtype)
        optimizer.state[param]["field"] = held.to(dtype, copy=True)
        optimizer.step()
        result = optimizer.state[param]["field"].double()
        assert close(result, expected)[is_stable].all(), backend
        assert optimizer.state[param]["number"] == 1.5


def test_the_random_rules_use_every_primitive():
    optimizer = optimizer_of(
        random_rule(1, FORMS), [x := nn.Parameter(torch.ones(3))], backend="eager"
    )
    x.grad = torch.ones(3)
    optimizer.step()
    programs = optimizer._stepper.plan.entries[0].step.programs.values()
    used = {node.op.name for program in programs for node in program.nodes}
    assert PRIMITIVES.keys() - used == {"to_count"}  # Which seeds all rounding.


@pytest.mark.parametrize("function", [ops.exp2, ops.log2, ops.cbrt])
def test_the_vectorised_functions_hold_over_the_whole_range(function):
    x = torch.cat(
        [torch.logspace(-37, 38, 3000), torch.linspace(0, 130, 3000), torch.tensor(EXTREMES)]
    )
    param = nn.Parameter(torch.zeros(2 * len(x)))
    param.grad = torch.cat([x, -x])
    optimizer_of(lambda g, s, o: Move(function(g)), [param]).step()
    expected = function(param.grad.double()).float()
    torch.testing.assert_close(param.detach(), expected, rtol=1e-6, atol=3e-38, equal_nan=True)


def assign(name):
    return lambda g, s, o: s.__setitem__(name, g)


@pytest.mark.parametrize(
    ("operation", "body"),
    [
        (r"\.shape", lambda g, s, o: g * g.shape[0]),
        (r"\.mean", lambda g, s, o: g - g.mean()),
        ("bool", lambda g, s, o: g if g else -g),
        ("bool", lambda g, s, o: g if o.lr else -g),
        ("bool", lambda g, s, o: g if s["number"] else -g),
        ("bool", lambda g, s, o: max(g, 0)),
        ("torch's 'tanh'", lambda g, s, o: torch.tanh(g)),
        ("NumPy's 'tanh'", lambda g, s, o: np.tanh(g)),
        ("float", lambda g, s, o: g * math.sqrt(s.t)),
        ("indexing", lambda g, s, o: g[0]),
        ("len", lambda g, s, o: g / len(g)),
        ("'%'", lambda g, s, o: g * (s.t % 2)),
        ("'@'", lambda g, s, o: g @ g),
        ("'&' on real", lambda g, s, o: g & g),
        (r"'\+' on boolean", lambda g, s, o: (g > 0) + (g > 1)),
        (r"'\*' on integer", lambda g, s, o: g * ops.to_bits(g)),
        ("'<<'", lambda g, s, o: ops.from_bits(ops.to_bits(g) << 40)),
        ("on a Tensor", lambda g, s, o: g * torch.ones(3)),
        ("dot of single numbers", lambda g, s, o: ops.dot(o.lr, o.lr)),
        ("the option 'beta'", lambda g, s, o: o.beta * g),
        ("the state 'unknown'", lambda g, s, o: s["unknown"]),
        ("assignment of 'number'", assign("number")),
        ("assignment of 'grad'", assign("grad")),
    ],
)
def test_what_not_every_back_end_has_is_refused_by_name(operation, body):
    with pytest.raises(ops.TraceError, match=f"{operation}.* cannot be traced"):
        optimizer_of(lambda *args: Move(body(*args)), [nn.Parameter(torch.ones(3))])


def test_a_nan_is_refused_before_a_call_can_spread_it(backend):
    x = nn.Parameter(torch.ones(5))
    x.grad = torch.tensor([1, math.nan, 1, 1, 1])
    optimizer = optimizer_of(
        lambda g, s, o: Move(ops.call_torch(torch.cumsum, g, 0)), [x], backend=backend
    )
    with pytest.raises(RuntimeError, match="gradient holds NaN"):
        optimizer.step()
    assert (x == 1).all()
