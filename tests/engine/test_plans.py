"""A plan follows its tensors one at a time, compiles only for new code, and holds no memory."""

import gc
import sys
import threading
import time
import weakref
from functools import cache, partial

import pytest
import torch
from support import (
    FASTEST,
    feed,
    identical,
    noise,
    parameters,
)
from torch import nn

import wolfling as wf
from wolfling import jit
from wolfling.engine import plan


@pytest.fixture
def compiled(monkeypatch):
    """Gives the number of kernels that the test has compiled, in a cache of its own."""
    if not jit.available():
        pytest.skip("Kernels cannot run here.")
    from wolfling.engine.cpu import bucket, kernel, launch

    compile_program = cache(kernel.Kernel)
    for module in (bucket, launch):
        monkeypatch.setattr(module, "compile_program", compile_program)
    return lambda: compile_program.cache_info().misses


@pytest.fixture
def checked(monkeypatch):
    """The positions of the tensors that are checked in full from now on."""
    positions, entry = [], plan.Entry
    monkeypatch.setattr(plan, "Entry", lambda at, *rest: positions.append(at) or entry(at, *rest))
    return positions


@pytest.mark.parametrize("starts_at_zero", [False, True])
def test_a_schedule_compiles_nothing_after_the_first_step(starts_at_zero, compiled):
    optimizer = wf.AdamW(parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    for step in range(8):
        optimizer.param_groups[0]["lr"] *= not (starts_at_zero and step in (0, 4))
        feed(optimizer, [step])
        schedule.step()
        assert compiled() == 1 + starts_at_zero  # lr=0 has a program of its own.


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
    assert 1 <= compiled() <= 2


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
    x = nn.Parameter(torch.zeros(9_000_000))  # So large that freeing it unmaps its memory.
    optimizer, refusals = wf.Adam([x]), []
    for delay, head_start in [(2e-3, 0), (0, 1e-4), (0, 3e-4), (0, 1e-3)]:
        x.grad = torch.ones_like(x)
        optimizer.step()
        thread = threading.Timer(delay, lambda: (optimizer.zero_grad(), optimizer.state[x].clear()))
        thread.start()
        time.sleep(head_start)
        try:
            optimizer.step()
        except RuntimeError as error:
            refusals.append(str(error))
        thread.join()
    assert all("another thread" in refusal for refusal in refusals)
    assert x.max() == x.min() < 0


def test_one_check_serves_new_tensors_of_one_form_and_each_gets_its_own_state(checked):
    def build(params):
        return wf.Adam(params, state_dtype=torch.int8)

    together = feed(build(parameters(*[(4, 3)] * 3, (5,))), 3)
    assert checked == [0, 3]
    identical(together, [feed(build([x]), 3)[0] for x in parameters(*[(4, 3)] * 3, (5,))])


def test_an_interrupt_at_any_line_leaves_the_state_complete():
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


def test_a_count_goes_on_past_float32s_last_whole_number():
    optimizer = wf.Adam(params := parameters((3,)))
    feed(optimizer, 1)
    saved = optimizer.state_dict()
    assert saved["state"][0]["step"].dtype == torch.float32
    saved["state"][0]["step"].fill_(2**24)
    optimizer.load_state_dict(saved)
    feed(optimizer, 3)
    assert optimizer.state[params[0]]["step"].item() == 2**24 + 3


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1})]
)
def test_a_sparse_gradient_gives_torchs_result(name, options, backend):
    def train(build):
        table = nn.Embedding.from_pretrained(noise((500, 4), 0), freeze=False, sparse=True)
        optimizer = build(table.parameters(), lr=0.1, **options)
        for step in range(4):
            optimizer.zero_grad()
            table(torch.tensor([3, 7, 3, 100 * step])).square().sum().backward()
            optimizer.step()
        return table.weight

    ours = train(partial(getattr(wf, name), backend=backend))
    torch.testing.assert_close(ours, train(getattr(torch.optim, name)))


@pytest.mark.parametrize("cls", [wf.SGD, wf.Adagrad])
def test_a_sparse_gradient_touches_only_its_rows(cls, backend):
    # Any arithmetic on the other rows, even adding 0, would turn their signalling NaNs quiet.
    signalling, rows = 0x7F800001, [3, 7, 3]
    bits = torch.full((500, 4), signalling, dtype=torch.int32)
    bits[rows] = 0
    table = nn.Embedding.from_pretrained(bits.view(torch.float32), freeze=False, sparse=True)
    optimizer = cls(table.parameters(), lr=0.1, backend=backend)
    table(torch.tensor(rows)).sum().backward()
    optimizer.step()
    assert (table.weight[rows] < 0).all()
    assert (bits != signalling).any(1).nonzero().flatten().tolist() == [3, 7]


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
