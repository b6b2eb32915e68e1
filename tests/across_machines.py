"""Runs the optimizer and sparse kernels on one machine, and compares the results on another.

`.ci/arm` uses it. By hand: `python tests/across_machines.py record FILE` on the first machine, and
`python tests/across_machines.py compare FILE` on the second. A third argument keeps only the cases
whose names contain it.
"""

import platform
import re
import sys
from functools import partial

import numpy as np
import support
import torch
from torch import nn

import wolfling as wf
from wolfling.jit import threads
from wolfling.jit.target import host

TOLERANCE = 1e-5
"""For the norm of the difference, as a share of the result's."""

ROUNDED_TOLERANCE = 2e-3
"""For int8 and bfloat16 state, where a last bit of torch's own operations can change a rounding."""

LAYERS = {
    "linear, one row": (partial(nn.Linear, 700, 301), (700,)),
    **{f"linear, {n} rows": (partial(nn.Linear, 700, 301), (n, 700)) for n in (3, 7, 10, 130)},
    **{
        f"3×3 on {side} lines": (partial(nn.Conv2d, 70, 33, 3, padding=1), (2, 70, side, 13))
        for side in range(1, 9)
    },
    "stride 2": (partial(nn.Conv2d, 9, 40, (5, 3), 2, 2), (3, 9, 21, 18)),
    "stride 3, dilation 2": (partial(nn.Conv2d, 9, 40, 3, 3, 1, 2), (1, 9, 21, 18)),
    "1×1": (partial(nn.Conv2d, 64, 600, 1), (2, 64, 7, 7)),
    "1-D, in groups": (partial(nn.Conv1d, 24, 36, 7, padding=3, groups=3), (2, 24, 99)),
}

MORE_STEPS = {
    "NuclearBall": partial(wf.FWAdaBound, constraint=wf.NuclearBall(min_size=0)),
    "Sparsity": partial(wf.AdamW, sparsity=wf.Sparsity(0.9, 6)),
    "clipping and an average": partial(wf.AdamW, max_grad_norm=1.0, ema=0.9),
}


def noise(shape, seed, dtype=torch.float32):
    """NumPy's normal numbers are the same on every processor, and torch's are not."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(tuple(shape))).to(dtype)


@torch.no_grad()
def infer(make, shape):
    layer, x = make(), noise(shape, 0)
    layer.weight.copy_(noise(layer.weight.shape, 1) * (noise(layer.weight.shape, 2) > 1.2))
    layer.bias.copy_(noise(layer.bias.shape, 3))
    sparse = wf.to_sparse(layer, x, min_sparsity=0)
    inputs = [x, x.contiguous(memory_format=torch.channels_last)] if x.dim() == 4 else [x]
    return [sparse(one) for one in inputs]


def train(build, dtype=torch.float32):
    """Return the moves of five steps. The large tensor is shared between two threads."""
    params = support.parameters((6, 4, 5, 3), (37,), (300, 131), dtype=dtype)
    before, optimizer = [param.detach().clone() for param in params], build(params)
    after = support.feed(optimizer, 5)
    assert set(optimizer.backends()) == {"fused"}
    return [new.double() - old.double() for new, old in zip(after, before, strict=True)]


def train_rows(build):
    """Step an embedding with sparse gradients, in which rows repeat."""
    table = nn.Embedding.from_pretrained(noise((50, 37), 0), freeze=False, sparse=True)
    optimizer = build(table.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        table(torch.arange(20) ** (step + 1) % 50).backward(noise((20, 37), step))
        optimizer.step()
    return [table.weight.detach()]


def cases():
    found = {f"sparse: {name}": partial(infer, *layer) for name, layer in LAYERS.items()}
    for case in support.ELEMENTWISE + support.ON_SETS:
        if "-auto-" in case.id:
            found[f"step: {case.id}"] = partial(train, *case.values)
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        found[f"step: AdamW on {dtype}"] = partial(train, wf.AdamW, dtype)
    for name, build in MORE_STEPS.items():
        found[f"step: more, {name}"] = partial(train, build)
    for build in (wf.SGD, wf.Adagrad):
        found[f"step: sparse rows, {build.__name__}"] = partial(train_rows, build)
    return found


def main(action, path, only=""):
    support.noise = noise
    torch.set_num_threads(2)
    assert threads.have_pool()
    print(f"{platform.machine()}, {host().lanes} lanes, torch {torch.__version__}", flush=True)
    chosen = {name: run for name, run in cases().items() if only in name}
    results = ((name, torch.cat([*map(torch.flatten, run())])) for name, run in chosen.items())
    if action == "record":
        return torch.save(dict(results), path)
    recorded, errors = torch.load(path), {}
    for name, result in results:
        error = errors[name] = float((result - recorded[name]).norm() / recorded[name].norm())
        print(f"{name}: {f'{error:.1e}' if error else 'identical'}", flush=True)
    failed = sum(
        not error <= (ROUNDED_TOLERANCE if re.search("-(int8|bfloat16)", name) else TOLERANCE)
        for name, error in errors.items()
    )
    identical = list(errors.values()).count(0)
    print(f"{len(errors)} cases: {identical} identical, {failed} past the tolerance.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
