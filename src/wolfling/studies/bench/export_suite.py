"""The suite `export`: exported models against ONNX Runtime, OpenVINO, torch and `to_sparse`."""

import contextlib
import copy
import io
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.export import Exported, export
from wolfling.lab import models
from wolfling.lab.errors import InputError
from wolfling.lab.report import Row
from wolfling.model.layers import Kind
from wolfling.model.matrices import matrices
from wolfling.studies.bench import inference_cases, onnx_runtime
from wolfling.studies.bench.inference_cases import Case
from wolfling.studies.bench.tables import Table, fastest, ratio_note, speedup, time_across_pools

_LEVEL = 90
"""The percentage of zeros, which lie at random in every layer but the embeddings."""

_PEERS = ("ONNX Runtime", "OpenVINO")
_DENSE, _SPARSE = "export", f"export, {_LEVEL}% zeros"


class _FirstOutput(nn.Module):
    """A model of Hugging Face's, from one tensor to one."""

    def __init__(self, name: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        kind = getattr(transformers, name)
        self.model = kind(kind.config_class(**settings))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def _on_images(name: str, **settings: Any) -> tuple[nn.Module, Tensor]:
    return _FirstOutput(name, num_labels=1000, **settings), torch.randn(1, 3, 224, 224)


def _minilm(batch: int, tokens: int) -> tuple[nn.Module, Tensor]:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return _FirstOutput("BertModel", **sizes), torch.randint(30_000, (batch, tokens))


def _gpt2() -> tuple[nn.Module, Tensor]:
    return _FirstOutput("GPT2Model", n_layer=6, use_cache=False), torch.randint(50_000, (1, 64))


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(256, 256, 2, batch_first=True), nn.Linear(256, 1000)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


MODELS: dict[str, Case] = {
    "MiniLM on 16 tokens": partial(_minilm, 1, 16),
    "MiniLM on 128 tokens": partial(_minilm, 1, 128),
    "MiniLM on 8 × 37 tokens": partial(_minilm, 8, 37),
    "ResNet-34 on 224×224": inference_cases.MODELS["ResNet-34 on 224×224"],
    "ResNet-34 on 32×32": inference_cases.MODELS["ResNet-34 on 32×32"],
    "ResNet-50 on 224×224": partial(_on_images, "ResNetForImageClassification"),
    "DenseNet-121 on 32×32": lambda: (models.densenet121(), torch.randn(1, 3, 32, 32)),
    "MobileNetV2 on 224×224": partial(_on_images, "MobileNetV2ForImageClassification"),
    "DistilGPT2's body on 64 tokens": _gpt2,
    "LSTM on 35 steps": lambda: (_Recurrent(), torch.randn(1, 35, 256)),
    "MLP on one row": lambda: (models.mlp(1024, 2048, 2048, 10), torch.randn(1, 1024)),
}


def tables() -> dict[str, Table]:
    if not all(map(find_spec, ("onnxruntime", "onnxscript", "openvino", "transformers"))):
        raise InputError('this suite needs an extra. In a clone: pip install ".[peers]"')
    return {title: partial(compare, case) for title, case in MODELS.items()}


def compare(case: Case, rounds: int) -> tuple[str, list[Row]]:
    with TemporaryDirectory() as folder:
        contenders = Contenders(case, Path(folder))
        text = "An untrained model in fp32, called from Python. Embeddings are not pruned."
        return f"{text} {ratio_note(rounds)}", contenders.rows(rounds)


class Contenders:
    """One model, made ready for each runtime."""

    def __init__(self, case: Case, folder: Path) -> None:
        model, self.x = inference_cases.build(case)
        pruned = _pruned(model)
        self.model, self.pruned = model, pruned
        self.onnx = _as_onnx(model, self.x)
        self.exports: dict[str, Exported] = {}
        self.seconds: dict[str, float] = {}
        for name, source in ((_DENSE, model), (_SPARSE, pruned)):
            began = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                self.exports[name] = export(source, self.x, folder / f"model{len(self.exports)}")
            self.seconds[name] = time.perf_counter() - began

    def rows(self, rounds: int) -> list[Row]:
        """Time them all, on as many threads as torch has."""
        work: dict[str, Callable[[], object]] = {
            "torch": partial(self.model, self.x),
            "ONNX Runtime": onnx_runtime.runner(self.onnx, self.x),
            "OpenVINO": _in_openvino(self.onnx, self.x),
            f"to_sparse, {_LEVEL}% zeros": partial(wf.to_sparse(self.pruned, self.x), self.x),
        }
        for name, exported in self.exports.items():
            exported.model.threads = torch.get_num_threads()
            work[name] = partial(exported, self.x.numpy())
        times = time_across_pools(work, rounds, own_pools=(*_PEERS, *self.exports))
        peer = times[fastest(times, _PEERS)]
        return [
            {
                "runtime": name,
                "ms": 1e3 * statistics.median(own),
                "speed / faster peer": speedup(own, peer),
                "export, s": self.seconds.get(name),
            }
            for name, own in times.items()
        ]


@torch.no_grad()
def _pruned(model: nn.Module) -> nn.Module:
    pruned = copy.deepcopy(model)
    for matrix in matrices(pruned).values():
        if matrix.kind is not Kind.EMBEDDING:
            matrix.tensor.mul_(100 * torch.rand_like(matrix.tensor) >= _LEVEL)
    return pruned


def _as_onnx(model: nn.Module, x: Tensor) -> bytes:
    """The peers get fixed shapes, at which they are fastest."""
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False, dynamo=True)
    assert program
    return program.model_proto.SerializeToString()


def _in_openvino(file: bytes, x: Tensor) -> Callable[[], object]:
    """Left to itself, OpenVINO would compute in bfloat16 where the processor can."""
    import openvino

    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(core.read_model(file), "CPU", settings).create_infer_request()
    return partial(request.infer, [x.numpy()], share_inputs=True)
