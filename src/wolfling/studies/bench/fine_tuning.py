"""The suite `fine-tuning`: the peak memory and the time of whole processes that train real models.

The models have random weights, which cost what trained ones do, so nothing is downloaded.
"""

import statistics
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wolfling as wf
from wolfling.lab.errors import InputError
from wolfling.lab.report import Row
from wolfling.lab.timing import seconds
from wolfling.studies.bench.tables import Table, ratio_note, speedup, time_in_turns

CAP = 1_000 * 10**6
"""The bytes of a small device, for the whole process."""


class Case(NamedTuple):
    """A model of `transformers`, and the shape of its batch.

    Attributes:
        block: The class of the blocks that are checkpointed.
    """

    architecture: str
    options: Mapping[str, Any]
    block: str
    shape: tuple[int, ...]


class Way(NamedTuple):
    """How to train. Unless it has `small_state`, the optimizer is torch's fused AdamW."""

    checkpoints: bool = False
    small_state: bool = False
    bits: int | None = None


_MINILM = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}
_IMAGES = (8, 3, 224, 224)
CASES = {
    "MiniLM": Case("BertForSequenceClassification", _MINILM, "BertLayer", (16, 128)),
    "ResNet-50": Case("ResNetForImageClassification", {}, "ResNetBottleNeckLayer", _IMAGES),
    "MobileNetV2": Case(
        "MobileNetV2ForImageClassification", {}, "MobileNetV2InvertedResidual", _IMAGES
    ),
    "distilgpt2": Case(
        "GPT2LMHeadModel", {"n_layer": 6, "use_cache": False}, "GPT2Block", (6, 128)
    ),
}
WAYS = {
    "torch's fused AdamW": Way(),
    "torch's, each block checkpointed": Way(checkpoints=True),
    "int8 state and step_in_backward": Way(small_state=True),
    "those, and 8-bit activations": Way(small_state=True, bits=8),
    "those, and 4-bit activations": Way(small_state=True, bits=4),
}


def tables() -> dict[str, Table]:
    if sys.platform != "linux":
        raise InputError("the suite 'fine-tuning' reads a process's memory as only Linux tells it")
    if not find_spec("transformers"):
        raise InputError("the suite 'fine-tuning' needs transformers: pip install transformers")
    found: dict[str, Table] = {name: partial(compare, case, WAYS) for name, case in CASES.items()}
    return found | {"Under a cap": lambda rounds: under_cap(CASES["MiniLM"], WAYS, CAP)}


def compare(case: Case, ways: Mapping[str, Way], rounds: int) -> tuple[str, list[Row]]:
    """Train in each way in a process of its own, and let them take turns. The first is the peer."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_Worker(case, way)) for name, way in ways.items()}
        times = time_in_turns({name: worker.iterate for name, worker in workers.items()}, rounds)
        peaks = {name: worker.peak() - worker.loaded for name, worker in workers.items()}
    peer = next(iter(ways))
    rows: list[Row] = [
        {
            "way": name,
            "peak, MB": peaks[name] // 10**6,
            "% of torch's": 100 * peaks[name] / peaks[peer],
            "iteration, s": statistics.median(times[name]),
            "multiple of torch's": speedup(times[peer], times[name]),
        }
        for name in ways
    ]
    text = (
        f"Batches of {' × '.join(map(str, case.shape))}. A peak is of resident memory above the "
        f"process with the model loaded, over {rounds + 1} iterations. {ratio_note(rounds)}"
    )
    return text, rows


def under_cap(case: Case, ways: Mapping[str, Way], cap: int) -> tuple[str, list[Row]]:
    """Take three steps in each way, in a new interpreter that is killed if it passes the cap."""
    rows: list[Row] = []
    for name, way in ways.items():
        with _Worker(case, way, start="spawn") as worker:
            finished = all(worker.iterate_within(cap) for _ in range(3))
            outcome = f"trains, in {worker.peak() // 10**6:,} MB" if finished else "killed"
        rows.append({"way": name, "loaded, MB": worker.loaded // 10**6, "outcome": outcome})
    text = (
        f"MiniLM. A watchdog kills each process once its resident memory passes {cap // 10**6:,} "
        "MB, with Python, the libraries and the model counted in."
    )
    return text, rows


class _Worker:
    """A process that takes a training step each time it is asked to.

    Attributes:
        loaded: Its resident bytes once it had the model and the batch.
    """

    def __init__(self, case: Case, way: Way, start: str = "forkserver") -> None:
        context: Any = get_context(start)
        module = "transformers.modeling_utils"  # It takes seconds to import.
        context.set_forkserver_preload([__name__, module])
        self.pipe, far_end = context.Pipe()
        arguments = case, way, torch.get_num_threads(), far_end
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        far_end.close()
        self.loaded: int = self.pipe.recv()

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.join()

    def iterate(self) -> float:
        self.pipe.send(None)
        return self.pipe.recv()

    def iterate_within(self, cap: int) -> bool:
        """Take a step, unless the process passes the cap first."""
        self.pipe.send(None)
        while not self.pipe.poll(0.005):
            if self.peak() > cap:
                return False
        self.pipe.recv()
        return self.peak() <= cap

    def peak(self) -> int:
        return _memory(self.process.pid, "VmHWM")


def _memory(process: int | str, field: str) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def _serve(case: Case, way: Way, threads: int, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    model, batch = _load(case)
    pipe.send(_memory("self", "VmRSS"))
    iteration = _training(model, batch, case, way)
    while True:
        pipe.recv()
        pipe.send(seconds(iteration))


def _load(case: Case) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    cls = getattr(transformers, case.architecture)
    model = cls(cls.config_class(**case.options)).train()
    labels = torch.randint(2, case.shape[:1])
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(case.shape), "labels": labels}
    tokens = torch.randint(model.config.vocab_size, case.shape)
    return model, {"input_ids": tokens, "labels": tokens if model.can_generate() else labels}


def _training(
    model: nn.Module, batch: dict[str, torch.Tensor], case: Case, way: Way
) -> Callable[[], None]:
    optimizer: torch.optim.Optimizer
    if way.small_state:
        optimizer = wf.AdamW(model, lr=1e-5, state_dtype=torch.int8)
        wf.step_in_backward(optimizer)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if way.bits:
        wf.compress_activations(model, way.bits)
    for layer in model.modules():
        if way.checkpoints and type(layer).__name__ == case.block:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def iteration() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return iteration
