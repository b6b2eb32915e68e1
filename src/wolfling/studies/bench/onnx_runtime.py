"""A model in ONNX Runtime, as a peer for sparse inference."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
from torch import Tensor, nn


def export(model: nn.Module, x: Tensor) -> dict[str, bytes]:
    """Return the model's `fp32` and `int8` files, for inputs of one shape.

    As ONNX Runtime's manual advises, convolutions are quantised statically, and others dynamically.
    """
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    try:
        with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            fp32, int8 = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
            program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False, dynamo=True)
            assert program
            proto = program.model_proto
            del proto.graph.value_info[:]  # The quantiser transposes weights, and infers them anew.
            for node in proto.graph.node:
                del node.metadata_props[:]  # Stack traces, which can outweigh a small model.
            fp32.write_bytes(proto.SerializeToString())
            if any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
                reader = SimpleNamespace(get_next=partial(next, iter([{"x": x.numpy()}]), None))
                unsigned = quantization.QuantType.QUInt8
                quantization.quantize_static(fp32, int8, reader, activation_type=unsigned)
            else:
                quantization.quantize_dynamic(fp32, int8, op_types_to_quantize=["MatMul"])
            return {"fp32": fp32.read_bytes(), "int8": int8.read_bytes()}
    finally:
        logging.disable(logging.NOTSET)


def runner(file: bytes, x: Tensor) -> Callable[[], object]:
    """Return a function that runs the file on `x`, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return partial(session.run, [session.get_outputs()[0].name], {"x": x.numpy()})
