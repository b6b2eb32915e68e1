"""The fused back end on tensors large enough for chunks, threads and sampling."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llvmlite.binding as llvm
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    SETS,
    feed,
    identical,
    noise,
    parameters,
    python,
    update_layout,
)

import wolfling as wf
from wolfling import ops
from wolfling.engine.cpu import topk
from wolfling.engine.cpu.kernel import write_module
from wolfling.jit import compiler, threads

LARGE = (70, 1001), (33,), (4097, 3)


@pytest.mark.parametrize(
    ("name", "method"),
    # A projection is the same call to torch code for every ball.
    [*((name, "frank-wolfe") for name in SETS), ("Box", "project"), ("KSupport", "project")],
)
def test_fused_passes_match_plain_torch(name, method):
    def run(backend):
        options = {
            "constraint": SETS[name](),
            "method": method,
            "metric": "euclidean" if method == "project" else "adaptive",
        }
        params = parameters((60, 400), (9, 7), dtype=torch.float64)
        return feed(wf.Adadelta(params, lr=10, backend=backend, **options), 3)

    torch.testing.assert_close(run("auto"), run("eager"), rtol=0, atol=1e-9)


def test_batches_of_a_large_group_match_plain_torch():
    def run(backend):
        params = parameters((900, 900), (40,), (700, 800), (50, 50))
        return feed(wf.SGD(params, constraint=wf.KSupport(0.1), backend=backend), 3)

    torch.testing.assert_close(run("auto"), run("eager"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        wf.FWAdaBound,
        partial(wf.GSAdam, state_dtype=torch.int8),
        partial(wf.Adam, state_dtype=torch.bfloat16, max_grad_norm=1, ema=0.9),
        partial(wf.Adam, state_dtype=torch.int8, constraint=wf.L2Ball()),
        partial(wf.SGD, constraint=wf.L1Ball()),
        partial(wf.SGD, constraint=wf.KSupport(0.1)),
    ],
)
def test_any_thread_count_gives_the_same_bits(build):
    results, generator = [], torch.get_rng_state()
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(feed(build(parameters(*LARGE)), 3))
        assert torch.get_num_threads() == count
    identical(*results)
    identical(torch.get_rng_state(), generator)


def test_two_optimizers_run_on_two_threads():
    def run(lr):
        return feed(wf.GSAdam(parameters(*LARGE), lr, weight_decay=0.123, maximize=True), 30)

    torch.set_num_threads(2)
    with ThreadPoolExecutor(2) as pool:
        identical(list(pool.map(run, (0.1, 0.2))), [run(0.1), run(0.2)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_steps_with_no_compiler_and_no_writable_folder():
    code = """
import os, signal, torch, support, wolfling as wf
torch.set_num_threads(2)
optimizer = wf.FWAdaBound(params := support.parameters((300, 300)))
support.feed(optimizer, 2)
if not (child := os.fork()):
    signal.alarm(60)
optimizer.step()
print(optimizer.backends(), params[0].detach().numpy().sum(), flush=True)
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""
    nowhere = {"PATH": "", "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    one, other = python(code, env=nowhere).splitlines()
    assert one == other
    assert "fused" in one


@settings(max_examples=60)
@given(
    size=st.sampled_from([1, 100, 24_577, 70_001]),
    fraction=st.sampled_from([1e-9, 0.003, 0.05, 0.5, 0.999, 1]),
    pattern=st.sampled_from(["normal", "ties", "zeros", "sorted", "spikes"]),
    seed=st.integers(0, 99),
)
def test_the_sampled_threshold_is_exact(size, fraction, pattern, seed):
    x = noise(size, seed)
    x = {
        "normal": x,
        "ties": (3 * x).round(),
        "zeros": x * (x > 2.5),
        "sorted": x.sort().values,
        "spikes": x * 1e4 ** (torch.arange(size) % 9 == 0),
    }[pattern]
    expected = [float(value) for value in ops.topk_stats(x.double(), fraction)]
    assert topk.topk_stats(x.numpy(), fraction) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (wf.FWAdaBound, torch.float32),
        (partial(wf.GSAdam, state_dtype=torch.int8), torch.float16),
        (partial(wf.AdamW, state_dtype=torch.bfloat16, constraint=wf.L1Ball()), torch.float32),
    ],
)
def test_kernels_compile_and_vectorise_for_neon(build, dtype):
    optimizer = build(parameters(dtype=dtype))
    feed(optimizer, 1)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("cortex-a53")
    assembly = machine.emit_assembly(
        compiler.optimise(write_module(update_layout(optimizer)), machine, light=True)
    )
    assert re.search(r"\bfmla\s+v\d+\.4s", assembly)
    assert set(re.findall(r"\bbl\s+(\w+)", assembly)) <= {
        "pow",
        threads.PARALLEL_FOR,
        *re.findall(r"work\d", assembly),
    }
