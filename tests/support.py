"""What the suites share: the combinations to cover, and a way to feed gradients."""

import subprocess
import sys
from functools import partial
from itertools import cycle

import pytest
import torch
from torch import nn

import wolfling as wf
from wolfling import jit
from wolfling.engine.layout import Layout
from wolfling.methods import phases

FASTEST = "fused" if jit.available() else "torch"
"""The back end that takes an ordinary CPU tensor."""
needs_kernels = pytest.mark.skipif(not jit.available(), reason="Kernels cannot run here.")

OPTIMIZERS = {
    "SGD": partial(wf.SGD, lr=1e-2, momentum=0.9),
    "Adagrad": wf.Adagrad,
    "Adadelta": wf.Adadelta,
    "RMSprop": partial(wf.RMSprop, momentum=0.5, centered=True),
    "Adam": partial(wf.Adam, amsgrad=True),
    "AdamW": wf.AdamW,
    "NAdam": wf.NAdam,
    "AdaBound": wf.AdaBound,
    "DiffGrad": wf.DiffGrad,
    "AdaHMG": wf.AdaHMG,
    "GSAdam": wf.GSAdam,
    "GSRMSprop": partial(wf.GSRMSprop, normalize=True),
    "FWAdaBound": wf.FWAdaBound,
    "printed": partial(wf.FWAdaBound, safeguards=False),
}
STATE_DTYPES = [torch.float32, torch.bfloat16, torch.int8]
SETS = {
    "Box": wf.Box,
    "L1Ball": wf.L1Ball,
    "L2Ball": wf.L2Ball,
    "LpBall": partial(wf.LpBall, 3),
    "Simplex": wf.Simplex,
    "KSparse": partial(wf.KSparse, 0.25, min_size=0),
    "KSupport": partial(wf.KSupport, 0.25, min_size=0),
    "GroupKSupport": partial(wf.GroupKSupport, 0.4, min_size=0),
    "NuclearBall": partial(wf.NuclearBall, min_size=0),
    "SpectralKSupport": partial(wf.SpectralKSupport, 0.4, min_size=0),
    "SpectralBall": partial(wf.SpectralBall, min_size=0),
}


def case(name, backend, state_dtype, set_name=None):
    constraint = {"constraint": SETS[set_name]()} if set_name else {}
    build = partial(OPTIMIZERS[name], backend=backend, state_dtype=state_dtype, **constraint)
    label = f"{name}-{backend}-{str(state_dtype).removeprefix('torch.')}-{set_name}"
    label = label.removesuffix("-None")
    # One test process takes all the cases of a build, and so compiles its kernels once.
    return pytest.param(build, id=label, marks=pytest.mark.xdist_group(label))


# Every pair of optimizer, back end and state type occurs, and so does every pair with a set.
_PAIRINGS = [
    [("auto", torch.float32), ("auto", torch.int8), ("torch", torch.bfloat16)],
    [("auto", torch.float32), ("auto", torch.bfloat16), ("torch", torch.int8)],
    [("auto", torch.int8), ("auto", torch.bfloat16), ("torch", torch.float32)],
]
ELEMENTWISE = [
    case(name, *pair) for name, pairs in zip(OPTIMIZERS, cycle(_PAIRINGS)) for pair in pairs
]
# Adam's first move has the same size everywhere, so rounding would decide its k largest entries.
_ON_SETS = ["AdaBound", "FWAdaBound", "AdamW", "NAdam", *["SGD", "FWAdaBound", "printed"] * 3]
ON_SETS = [
    case(name, *pair, set_name)
    for set_name, name, pairs in zip(SETS, _ON_SETS, cycle(_PAIRINGS))
    for pair in pairs
]
ON_MATRICES = [
    pytest.param(
        partial(cls, backend=backend, state_dtype=dtype), id=f"{cls.__name__}-{backend}-{name}"
    )
    for cls in (wf.Muon, wf.SpectralFWAdaBound)
    for backend, dtype, name in [("auto", torch.float32, "float32"), ("torch", torch.int8, "int8")]
]
every_build = pytest.mark.parametrize("build", ELEMENTWISE + ON_SETS + ON_MATRICES)
"""For what depends on a rule's or a set's own code and state."""
every_elementwise_build = pytest.mark.parametrize("build", ELEMENTWISE)


def among(cases, *labels):
    by_label = {one.id: one for one in cases}
    return [by_label[label] for label in labels]


# These dozen have every back end, state type and method, the factor and the rules with a barrier.
SOME_ELEMENTWISE = among(
    ELEMENTWISE,
    "SGD-auto-float32",
    "Adam-torch-int8",
    "AdamW-auto-int8",
    "NAdam-torch-bfloat16",
    "GSRMSprop-auto-bfloat16",
    "FWAdaBound-auto-float32",
)
SOME_ON_SETS = among(
    ON_SETS,
    "AdamW-auto-int8-L2Ball",
    "FWAdaBound-torch-float32-KSparse",
    "SGD-auto-float32-GroupKSupport",
    "SGD-auto-float32-SpectralBall",
)
some_builds = pytest.mark.parametrize("build", SOME_ELEMENTWISE + SOME_ON_SETS + ON_MATRICES[:3])
"""For torch's protocol, which every build follows with the same code."""
some_elementwise_builds = pytest.mark.parametrize("build", SOME_ELEMENTWISE)


def noise(shape, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(
        shape, generator=generator, dtype=torch.promote_types(dtype, torch.float32)
    ).to(dtype)


def parameters(*shapes, dtype=torch.float32):
    shapes = shapes or [(6, 4, 5, 3), (37,)]
    return [nn.Parameter(0.1 * noise(shape, 1000 + i, dtype)) for i, shape in enumerate(shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def feed(optimizer, steps, arrange=lambda grad: grad):
    """Step with gradients that depend only on the step's number and the parameter's shape."""
    for step in range(steps) if isinstance(steps, int) else steps:
        for param in params_of(optimizer):
            param.grad = arrange(noise(param.shape, step, param.dtype))
        optimizer.step()
    return [param.detach() for param in params_of(optimizer)]


def identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


def move_error(result, expected, start):
    """How far some weights are from those expected, as a share of the move that led to those."""
    result, expected, start = (
        torch.cat([x.detach().flatten() for x in ([one] if torch.is_tensor(one) else one)])
        for one in (result, expected, start)
    )
    return float((result - expected).norm() / (expected - start).norm())


def snapshot(optimizer):
    """A copy of the weights and the state."""
    return [
        {"weight": param.detach().clone()}
        | {name: torch.as_tensor(value).clone() for name, value in optimizer.state[param].items()}
        for param in params_of(optimizer)
    ]


def update_layout(optimizer):
    """The tables and passes of the kernel that has updated an optimizer's first tensor."""
    bucket = next(iter(optimizer._stepper.plan.buckets.values()))
    return Layout(bucket.entries[0].step.programs[phases.update], bucket.table.buffers)


def python(code, *args, **options):
    """Run code in a new process that can import this module, and return what it prints."""
    code = f"import sys; sys.path[:0] = {sys.path!r}\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
