"""The time of a step that takes polar factors: on a small network, and on stacks of matrices."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab import timing
from wolfling.lab.contenders import Contender, build_optimizer
from wolfling.lab.report import Row, Section
from wolfling.lab.tasks.warped_digits import SIDE, network
from wolfling.studies.bench.tables import speedup
from wolfling.studies.reproduce.muon import CHALLENGERS
from wolfling.studies.reproduce.study import ADAMW

STACKS = [
    (6, 128, 512),
    (2, 256, 2304),
    (3, 128, 128),
    (24, 32, 96),
    (24, 384, 384),
    (12, 384, 1536),
]
"""How many matrices, and their shape. The last two stacks are MiniLM's."""
ROUNDS, NETWORK_ROUNDS, PROCESSES = 3, 25, 3


def step_sections(device: str) -> list[Section]:
    """Time the optimizers in interleaved rounds, on the demo's network and on each of `STACKS`."""
    on_network = (
        "Each step follows a backward pass. Compiling is what the first step of a new process "
        f"takes beyond its second, as the median of {PROCESSES} processes."
    )
    on_stacks = (
        "The last three columns are multiples of wf.Muon's time. torch's always multiplies in "
        "bfloat16, so the last shows what it would take in float32."
    )
    return [
        Section("The demo's network", on_network, _network_rows(device)),
        Section("Muon's step", on_stacks, [_row(*stack, device) for stack in STACKS]),
    ]


def _network_rows(device: str) -> list[Row]:
    contenders = [ADAMW, *CHALLENGERS]
    times = timing.interleave([_step_timer(one, device) for one in contenders], NETWORK_ROUNDS)
    return [
        {
            "optimizer": contender.name,
            "step (ms)": 1e3 * median(own),
            "times AdamW's": speedup(times[0], own),
            "compiling (s)": _in_new_processes(partial(_compiling, contender, device)),
        }
        for contender, own in zip(contenders, times, strict=True)
    ]


def _step_timer(contender: Contender, device: str) -> timing.Trial:
    model, images = network().to(device), torch.randn(80, 1, SIDE, SIDE, device=device)
    optimizer = build_optimizer(partial(contender.optimizer, **contender.options), model)

    def trial() -> float:
        optimizer.zero_grad()
        model(images).logsumexp(1).mean().backward()
        return timing.seconds(optimizer.step, device)

    return trial


def _compiling(contender: Contender, device: str) -> float:
    trial = _step_timer(contender, device)
    return trial() - trial()


def _in_new_processes(measure: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return median(pool.submit(measure).result() for _ in range(PROCESSES))


def _row(count: int, rows: int, columns: int, device: str) -> Row:
    params = [nn.Parameter(torch.randn(rows, columns, device=device)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    steps: list[Callable[[], object]] = [
        wf.Muon(params).step,
        wf.SpectralFWAdaBound(params).step,
        torch.optim.Muon(params).step,
        partial(_float32_step, params, [torch.zeros_like(param) for param in params]),
    ]
    trials = [partial(timing.seconds, step, device) for step in steps]
    ours, *others = timing.interleave(trials, ROUNDS)
    spectral, theirs, plain = (speedup(ours, one).mean for one in others)
    return {
        "matrices": f"{count} of {rows} × {columns}",
        "wf.Muon (ms)": 1e3 * median(ours),
        "SpectralFWAdaBound": spectral,
        "torch.optim.Muon": theirs,
        "a loop in float32": plain,
    }


@torch.no_grad()
def _float32_step(params: list[nn.Parameter], momenta: list[Tensor]) -> None:
    for param, momentum in zip(params, momenta, strict=True):
        assert param.grad is not None
        x = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95)
        x /= x.norm()
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(
                x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
            )
        param.mul_(1 - 1e-4).sub_(x, alpha=1e-3)
