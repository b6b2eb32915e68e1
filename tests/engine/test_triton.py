"""The CUDA kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import math
import os
from itertools import cycle

import pytest
import torch
from support import OPTIMIZERS, STATE_DTYPES, feed, identical, noise, parameters, python
from torch import nn

import wolfling as wf

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = (70, 61), (), (0,), (300,)


def on_device(*shapes, dtype=torch.float32):
    return [nn.Parameter(x.detach().to(DEVICE)) for x in parameters(*shapes, dtype=dtype)]


def unaligned(grad):
    return torch.empty(grad.numel() + 1).to(DEVICE, grad.dtype)[1:].view_as(grad).copy_(grad)


def run(build, backend, dtype=torch.float32, **options):
    optimizer = build(on_device(*SHAPES, dtype=dtype), backend=backend, **options)
    group = optimizer.param_groups[0]
    for step, lr in enumerate([0, *[group["lr"]] * 3]):
        group["lr"] = lr
        weights = feed(optimizer, [step], unaligned if step == 2 else lambda grad: grad.to(DEVICE))
    assert optimizer.backends() == {backend}
    return torch.cat([weight.flatten().float() for weight in weights])


@pytest.mark.parametrize(("name", "state_dtype"), list(zip(OPTIMIZERS, cycle(STATE_DTYPES))))
def test_every_rule_matches_plain_torch(name, state_dtype):
    options = {"constraint": wf.Box(0.2), "weight_decay": 0.1, "state_dtype": state_dtype}
    ours, plain = (run(OPTIMIZERS[name], backend, **options) for backend in ("triton", "torch"))
    differs = ~torch.isclose(ours, plain, rtol=0, atol=1e-6)
    # A last bit of arithmetic can tip the rounding of low-precision state.
    assert differs.float().mean() <= (0 if state_dtype == torch.float32 else 0.002)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_round_as_in_plain_torch(dtype):
    ours, plain = (run(wf.Adam, backend, dtype) for backend in ("triton", "torch"))
    assert (ours != plain).float().mean() < 0.002


def test_sparsity_clipping_and_the_average_match_plain_torch():
    options = {"sparsity": wf.Sparsity(0.8, 4), "max_grad_norm": 1, "ema": 0.9}
    torch.testing.assert_close(*(run(wf.AdamW, one, **options) for one in ("triton", "torch")))


def test_a_rule_with_nothing_to_do_at_a_rate_of_zero():
    torch.testing.assert_close(*(run(wf.SGD, backend) for backend in ("triton", "torch")))


def test_a_bad_entry_does_not_spread_and_nothing_else_is_written():
    memory = torch.zeros(900, device=DEVICE)
    x = nn.Parameter(memory[300:600])
    x.grad = noise(300, 0).to(DEVICE)
    x.grad[7], x.grad[290] = math.nan, math.inf
    optimizer = wf.Adam([x], state_dtype=torch.int8, backend="triton")
    for _ in range(2):
        optimizer.step()
    identical(x.isfinite(), x.grad.isfinite())
    assert not torch.cat([memory[:300], memory[600:]]).any()


def test_what_the_kernel_does_not_take_goes_to_another_back_end():
    optimizer = wf.SGD(on_device(), constraint=wf.L2Ball(), backend="triton")
    feed(optimizer, 1, lambda grad: grad.to(DEVICE))
    assert optimizer.backends() == {"torch" if DEVICE == "cuda" else "fused"}


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_step_is_one_launch_and_never_waits_for_the_device():
    optimizer = wf.FWAdaBound(on_device(*SHAPES), backend="triton")
    feed(optimizer, 2, torch.Tensor.cuda)
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    launched = [e.name for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    assert launched.count("step") == 1


def test_kernels_compile_for_a_gpu_with_wide_loads(tmp_path):
    code = """
import support, torch, triton, wolfling as wf
from triton.backends.compiler import GPUTarget
from wolfling.engine.gpu.bucket import OPTIONS, compile_for_gpu
for cls, state_dtype, dtype in [
    (wf.FWAdaBound, torch.float32, torch.float32),
    (wf.GSAdam, torch.int8, torch.float16),
    (wf.AdaHMG, torch.bfloat16, torch.bfloat16),
]:
    optimizer = cls(support.parameters(dtype=dtype), state_dtype=state_dtype)
    support.feed(optimizer, 1)
    kernel = compile_for_gpu(support.update_layout(optimizer))
    types = {"owners": "*i64", "table": "*i64", "scalars": "*fp64"}
    source = triton.compiler.ASTSource(kernel, types)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), OPTIONS)
    print(len(built.asm["cubin"]) > 0 and "ld.global.v4" in built.asm["ptx"])
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert python(code, env=env).split() == ["True"] * 3
