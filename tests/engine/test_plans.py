"""A plan follows its tensors one at a time, compiles only for new code, and holds no memory."""

import gc
import sys
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from support import (
    ELEMENTWISE,
    FASTEST,
    OPTIMIZERS,
    feed,
    identical,
    needs_kernels,
    noise,
    parameters,
    python,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wolfling as wf
from wolfling import jit
from wolfling.engine import plan


@pytest.fixture
def compiled():
    """Empties the kernel cache, and gives the number of kernels that have been compiled since."""
    if not jit.available():
        pytest.skip("Kernels cannot run here.")
    from wolfling.engine.cpu.kernel import compile_program

    compile_program.cache_clear()
    return lambda: compile_program.cache_info().misses


@pytest.fixture
def checked(monkeypatch):
    """The positions of the tensors that are checked in full from now on."""
    positions, entry = [], plan.Entry
    monkeypatch.setattr(plan, "Entry", lambda at, *rest: positions.append(at) or entry(at, *rest))
    return positions


def test_a_schedule_compiles_nothing_after_the_first_step(compiled):
    optimizer = wf.AdamW(parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    feed(optimizer, 1)
    assert compiled() == 2
    for step in range(8):
        schedule.step()
        optimizer.param_groups[0]["lr"] *= step != 4
        feed(optimizer, [step])
    assert compiled() == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda number: wf.L2Ball(radius=number),
        lambda number: wf.Box(low=-number, high=number),
        lambda number: wf.LpBall(2 + number, radius=1),
        lambda number: wf.KSupport(number, radius=number, min_size=0),
    ],
)
def test_a_sets_numbers_are_not_compiled_in(make, compiled):
    def run(backend):
        groups = [{"params": parameters((9, 8)), "constraint": make(n)} for n in (0.1, 0.2, 0.3)]
        optimizer, counts = wf.SGD(groups, lr=0.1, backend=backend), set()
        for step in range(4):
            weights = feed(optimizer, [step])
            optimizer.param_groups[0]["constraint"] = make(0.09 - step / 100)
            counts.add(compiled())
        assert len(counts) == 1
        return weights

    torch.testing.assert_close(run("auto"), run("eager"))
    assert 2 <= compiled() <= 3


def test_only_the_tensor_that_changes_is_checked_again(checked, backend):
    optimizer = wf.Adam(params := parameters(*[(4, 3)] * 5), backend=backend)
    feed(optimizer, 1)
    checked.clear()
    params[1].grad, params[2].data = None, params[2].data.clone()
    optimizer.step()
    feed(optimizer, 1)
    assert checked == []
    params[3].data = params[3].data.T.contiguous().T
    feed(optimizer, 3)
    assert checked == [3]


def test_subclasses_and_transposed_gradients_stay_fused():
    class Tagged(nn.Parameter):
        pass

    optimizer = wf.Adam([Tagged(*parameters((6, 5)))])
    result = feed(optimizer, 3, lambda grad: grad.T.contiguous().T)
    assert optimizer.backends() == {FASTEST}
    identical(result, feed(wf.Adam(parameters((6, 5))), 3))


@pytest.mark.parametrize("release", ["clear", "move", "delete"])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.int8])
def test_state_that_is_let_go_is_freed_at_once(release, state_dtype, backend):
    optimizer = wf.Adam(params := parameters(), state_dtype=state_dtype, backend=backend)
    feed(optimizer, 2)
    held = [optimizer.state[params[0]]["exp_avg"], params[0].grad, params[0].data]
    memories = [weakref.ref(held.pop().untyped_storage()) for _ in range(3)]
    gc.disable()
    try:
        params[0].grad, params[0].data = None, params[0].data.clone()
        if release == "clear":
            optimizer.state.clear()
        elif release == "move":
            state = optimizer.state[params[0]]
            state["exp_avg"] = state["exp_avg"].to("meta")
        else:
            del optimizer
        assert [memory() for memory in memories] == [None] * 3
    finally:
        gc.enable()


def test_another_thread_may_free_gradients_and_state_during_a_step():
    code = """
import threading, time, torch, wolfling as wf
x = torch.nn.Parameter(torch.zeros(9_000_000))
optimizer = wf.Adam([x])
for delay, head_start in [(2e-3, 0), (0, 1e-4), (0, 3e-4), (0, 1e-3)] * 2:
    x.grad = torch.ones_like(x)
    optimizer.step()
    thread = threading.Timer(delay, lambda: (optimizer.zero_grad(), optimizer.state[x].clear()))
    thread.start()
    time.sleep(head_start)
    try:
        optimizer.step()
    except RuntimeError as error:
        assert "another thread" in str(error)
    thread.join()
print(bool(x.max() == x.min() < 0))
"""
    assert python(code).strip() == "True"


def test_an_interrupt_at_any_line_leaves_the_state_whole():

    def run(lines):
        optimizer = wf.Adam(params := parameters((5, 4), (3,)))
        feed(optimizer, 2)
        params[0].data = params[0].data.T.contiguous().T
        left = iter(range(lines))

        def interrupt(frame, event, arg):
            if "wolfling" in frame.f_code.co_filename and next(left, None) is None:
                raise KeyboardInterrupt
            return interrupt

        before = sys.gettrace()
        sys.settrace(interrupt)
        try:
            optimizer.step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
            torch.set_grad_enabled(True)
        assert all(optimizer.state[p]["exp_avg_sq"].all() for p in params)
        feed(optimizer, 1)
        return {int(optimizer.state[p]["step"]) for p in params}

    assert set.union(*map(run, [*range(0, 3000, 41), 10**6])) == {3, 4}


@pytest.mark.parametrize("build", [one for one in ELEMENTWISE[::5] if "auto" in one.id])
@needs_kernels
def test_the_python_watcher_gives_the_native_ones_result(build, monkeypatch):
    def run():
        optimizer = build(params := parameters())
        feed(optimizer, 2)
        params[0].data, params[1].grad = params[0].data.to(memory_format=torch.channels_last), None
        optimizer.step()
        return feed(optimizer, 2)

    native = run()
    monkeypatch.setattr("wolfling.engine.cpu.guard.available", lambda: False)
    identical(run(), native)


def test_a_count_goes_on_past_float32s_last_whole_number():
    optimizer = wf.Adam(params := parameters((3,)))
    feed(optimizer, 1)
    saved = optimizer.state_dict()
    assert saved["state"][0]["step"].dtype == torch.float32
    saved["state"][0]["step"].fill_(2**24)
    optimizer.load_state_dict(saved)
    feed(optimizer, 3)
    assert optimizer.state[params[0]]["step"].item() == 2**24 + 3


class Counting(TorchDispatchMode):
    """Counts the operations that would launch work on a device, or wait for it."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        flat = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        if not func.is_view and any(isinstance(x, torch.Tensor) and x.numel() > 1 for x in flat):
            self.calls[func.__name__] += 1
        return func(*args, **kwargs or {})


def launches(build, tensors, device="cpu"):
    params = [nn.Parameter(torch.ones(8, 8, device=device)) for _ in range(tensors)]
    optimizer = build(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    with Counting() as counting:
        optimizer.step()
    return counting.calls.total()


@pytest.mark.parametrize(
    ("name", "options", "extra"),
    [
        ("SGD", {"momentum": 0.9}, 0),
        ("Adam", {}, 0),
        ("AdamW", {}, 0),
        ("RMSprop", {}, 1),
        ("Adagrad", {}, 0),
    ],
)
def test_multi_tensor_calls_are_about_as_few_as_torchs(name, options, extra):
    ours = launches(partial(getattr(wf, name), backend="torch", **options), 30)
    assert (
        ours <= launches(partial(getattr(torch.optim, name), foreach=True, **options), 30) + extra
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_calls_do_not_grow_with_the_number_of_tensors(name):
    state_dtype = torch.int8 if len(name) % 2 else torch.float32
    build = partial(OPTIMIZERS[name], backend="torch", state_dtype=state_dtype, max_grad_norm=1)
    assert launches(build, 30) == launches(build, 3)


def test_a_device_that_cannot_be_read_is_stepped_without_waiting(checked):
    assert launches(partial(wf.AdamW, ema=0.9), 3, "meta") < 15
    assert checked == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1})]
)
def test_a_sparse_gradient_gives_torchs_result_at_the_cost_of_its_rows(name, options, backend):
    def train(build):
        table = nn.Embedding.from_pretrained(noise((5000, 4), 0), freeze=False, sparse=True)
        optimizer = build(table.parameters(), lr=0.1, **options)
        for step in range(4):
            optimizer.zero_grad()
            table(torch.tensor([3, 7, 3, 100 * step])).square().sum().backward()
            with torch.profiler.profile(profile_memory=step == 3) as profile:
                optimizer.step()
        return table.weight, max(event.cpu_memory_usage for event in profile.events())

    ours, allocated = train(partial(getattr(wf, name), backend=backend))
    torch.testing.assert_close(ours, train(getattr(torch.optim, name))[0])
    assert allocated < 2000 or "momentum" in options


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("shape", [(40,), (40, 3), (40, 16), (40, 7, 21)])
def test_gradients_may_turn_from_sparse_to_dense_or_to_nothing(name, shape):
    def train(build):
        x = nn.Parameter(noise(shape, 0, torch.float64))
        optimizer = build([x], lr=0.1, maximize=True)
        for step, count in enumerate([60, 0, 5, None, "dense", 9, 9]):
            rows = torch.arange(count if isinstance(count, int) else 4) ** 2 % 40
            values = noise((len(rows), *shape[1:]), step, torch.float64)
            grad = torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=True)
            x.grad = {None: None, "dense": grad.to_dense()}.get(count, grad)
            x.data = x.data.clone()
            optimizer.step()
        return x, optimizer

    ours, optimizer = train(getattr(wf, name))
    torch.testing.assert_close(ours, train(getattr(torch.optim, name))[0])
    assert optimizer.backends() == {FASTEST}
