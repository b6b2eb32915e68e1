"""The suite `inference`: `to_sparse` against torch, torch's CSR and ONNX Runtime."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab.errors import InputError
from wolfling.lab.report import Estimate, Row
from wolfling.studies.bench import onnx_runtime
from wolfling.studies.bench.inference_cases import LAYERS, MODELS, TRAINED, Case, build, pruned
from wolfling.studies.bench.inference_training import compare_training
from wolfling.studies.bench.tables import (
    Table,
    Times,
    fastest,
    ratio_note,
    speedup,
    time_across_pools,
)

LEVELS = (70, 90, 95)
"""The percentages of zeros, which lie at random in every linear and convolutional layer."""

_ONNX, _INT8 = "ONNX Runtime, fp32", "ONNX Runtime, int8"


Work = Callable[[], object]


def tables() -> dict[str, Table]:
    if not all(map(find_spec, ("onnxruntime", "onnxscript", "transformers"))):
        raise InputError('this suite needs an extra. In a clone: pip install ".[peers]"')
    layers = {title: partial(compare_layers, cases) for title, cases in LAYERS.items()}
    models = {title: partial(compare_model, case) for title, case in MODELS.items()}
    trained = {title: partial(compare_training, case) for title, case in TRAINED.items()}
    return {**layers, **models, **trained}


def compare_layers(cases: Mapping[str, Case], rounds: int) -> tuple[str, list[Row]]:
    rows: list[dict[str, Any]] = []
    for name, case in cases.items():
        layer, x = build(case)
        work: dict[str, Work] = {"torch": partial(layer, x), **_onnx_peers(layer, x)}
        for level in LEVELS:
            thinned = pruned(layer, level)
            work[f"{level}%"] = partial(wf.to_sparse(thinned, x, min_sparsity=0), x)
            if level >= 90:
                work[f"CSR {level}%"] = _with_csr(thinned, x)
        times = _time(work, rounds)
        dense = times[fastest(times, ["torch", _ONNX])]
        rows.append(
            {"layer": name, "dense (µs)": 1e6 * statistics.median(dense)}
            | {"int8": speedup(times[_INT8], dense)}
            | {f"{level}%": speedup(times[f"{level}%"], dense) for level in LEVELS}
            | {f"{n}% / CSR": speedup(times[f"{n}%"], times[f"CSR {n}%"]) for n in LEVELS[1:]}
        )
    means = {
        heading: Estimate(statistics.geometric_mean(row[heading].mean for row in rows))
        for heading in list(rows[0])[2:]
    }
    text = (
        "Speed over the faster of torch and ONNX Runtime in fp32, for ONNX Runtime's int8 and for "
        "the sparse layer at each share of zeros; then over torch's CSR."
    )
    total = {"layer": "Geometric mean", "dense (µs)": None, **means}
    return f"{text} {ratio_note(rounds)}", [*rows, total]


def compare_model(case: Case, rounds: int) -> tuple[str, list[Row]]:
    model, x = build(case)
    work: dict[str, Work] = {"torch": partial(model, x), **_onnx_peers(model, x)}
    if x.dim() == 4:
        layout = torch.channels_last
        in_layout = copy.deepcopy(model).to(memory_format=layout)
        work["torch, channels last"] = partial(in_layout, x.contiguous(memory_format=layout))
    dense_peers, conversions = [name for name in work if name != _INT8], {}
    for level in LEVELS:
        name, thinned = f"to_sparse, {level}% zeros", pruned(model, level)
        began = time.perf_counter()
        work[name] = partial(wf.to_sparse(thinned, x), x)
        conversions[name] = time.perf_counter() - began
    times = _time(work, rounds)
    dense = times[fastest(times, dense_peers)]
    rows: list[Row] = [
        {
            "runtime": name,
            "ms": 1e3 * statistics.median(own),
            "speed / fastest fp32 peer": speedup(own, dense),
            "conversion, s": conversions.get(name),
        }
        for name, own in times.items()
    ]
    text = "An untrained model. Only ONNX Runtime folds BatchNorm. Embeddings are not pruned."
    return f"{text} {ratio_note(rounds)}", rows


def _onnx_peers(model: nn.Module, x: Tensor) -> dict[str, Work]:
    files = onnx_runtime.export(model, x)
    return {f"ONNX Runtime, {name}": onnx_runtime.runner(file, x) for name, file in files.items()}


def _with_csr(layer: Any, x: Tensor) -> Work:
    """torch's sparse product at its best: with 32-bit indices, and with no transposes timed."""
    with warnings.catch_warnings(action="ignore"):  # torch calls this layout a beta.
        csr = layer.weight.detach().flatten(1).to_sparse_csr()
        indices = csr.crow_indices().int(), csr.col_indices().int()
        weight = torch.sparse_csr_tensor(*indices, csr.values(), csr.shape)
    bias = layer.bias.detach()
    if x.dim() == 4:
        unfold = nn.Unfold(layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        return lambda: torch.addmm(bias[:, None], weight, unfold(x).transpose(0, 1).flatten(1))
    if len(x) == 1:
        return partial(torch.addmv, bias, weight, x[0])
    return partial(torch.addmm, bias[:, None], weight, x.T.contiguous())


def _time(work: Mapping[str, Work], rounds: int) -> Times:
    return time_across_pools(work, rounds, own_pools=(_ONNX, _INT8))
