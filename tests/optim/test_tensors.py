"""Whatever tensors an optimizer is given, it gives the right result or refuses."""

import math
import re

import pytest
import torch
from support import (
    ELEMENTWISE,
    FASTEST,
    ON_SETS,
    SETS,
    every_build,
    every_elementwise_build,
    feed,
    identical,
    move_error,
    needs_kernels,
    noise,
    parameters,
    snapshot,
    some_builds,
    some_elementwise_builds,
)
from torch import nn

import wolfling as wf

SHAPE = (6, 4, 5, 3)
LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda t: t.repeat_interleave(2, 3)[..., ::2],
}


# Where a step goes to a corner of its set, the rounding of low-precision state may pick another.
JUMPY = "(8|16)-(L1|Simplex|KSparse)|printed-.*(8|16)$"
every_steady_build = pytest.mark.parametrize(
    "build", [one for one in ELEMENTWISE + ON_SETS if not re.search(JUMPY, one.id)]
)


ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.02, torch.int8: 0.08}


def assert_same_move(build, result, expected, start):
    """Equal to rounding: of the arithmetic, or of low-precision state."""
    assert move_error(result, expected, start) <= ROUNDING[build.keywords["state_dtype"]]


@every_steady_build
def test_any_layout_gives_the_contiguous_result(build):
    (start,) = parameters(SHAPE)
    (expected,) = feed(build(parameters(SHAPE)), 4)
    for name, arrange in LAYOUTS.items():
        optimizer = build([nn.Parameter(arrange(start.detach().clone()))])
        assert_same_move(build, *feed(optimizer, 4, arrange), expected, start)
        if name != "strided" and build.keywords["backend"] == "auto":
            assert optimizer.backends() == {FASTEST}
        assert_same_move(build, *feed(build(parameters(SHAPE)), 4, arrange), expected, start)


@every_steady_build
def test_layouts_may_change_between_steps(build):
    (start,), (param,) = parameters(SHAPE), parameters(SHAPE)
    optimizer = build([param])
    feed(optimizer, [0])
    param.data = LAYOUTS["channels_last"](param.data)
    feed(optimizer, [1], LAYOUTS["channels_last"])
    for value in optimizer.state[param].values():
        if torch.is_tensor(value) and value.shape == SHAPE:
            value.data = LAYOUTS["transposed"](value.data)
    feed(optimizer, [2], LAYOUTS["channels_last"])
    param.data = param.data.contiguous()
    assert_same_move(build, *feed(optimizer, [3]), *feed(build(parameters(SHAPE)), 4), start)
    assert optimizer.backends() == {FASTEST if build.keywords["backend"] == "auto" else "torch"}


@some_elementwise_builds
def test_odd_tensors_in_one_group_step_as_they_would_alone(build):
    def odd():
        mixed = [parameters((5,), dtype=dtype)[0] for dtype in (torch.float64, torch.complex64)]
        return [*parameters((), (0,), (3, 0), (1, 1)), *mixed]

    together = feed(build(odd()), 3)
    identical(together, [feed(build([param]), 3)[0] for param in odd()])
    assert all(
        not torch.equal(*pair) for pair in zip(together, odd(), strict=True) if pair[0].numel()
    )


@some_builds
def test_complex_numbers_are_pairs_of_reals(build):
    (pairs,) = parameters((8, 5, 2))
    number = nn.Parameter(torch.view_as_complex(pairs.detach().clone()))
    optimizer = build([number])
    for step in range(3):
        number.grad = torch.view_as_complex(noise(pairs.shape, step))
        optimizer.step()
    identical(torch.view_as_real(number.detach()), *feed(build([pairs]), 3))


def test_parameters_that_share_memory_step_in_turn_as_in_torch():
    def run(library):
        memory = noise(100_000, 0)
        views = [nn.Parameter(memory[:70_000]), nn.Parameter(memory[30_000:])]
        feed(library.AdamW(views, lr=0.1, weight_decay=1), 3)
        return memory

    torch.set_num_threads(2)
    torch.testing.assert_close(run(wf), run(torch.optim))


@pytest.mark.parametrize(
    ("start", "dtype", "state_dtype"),
    [
        (1.0, torch.bfloat16, torch.float32),
        (-1e-6, torch.bfloat16, torch.int8),
        (1.0, torch.float16, torch.int8),
        (-1e-6, torch.float16, torch.bfloat16),
    ],
)
def test_updates_below_the_rounding_step_add_up(start, dtype, state_dtype, backend):
    x = nn.Parameter(torch.full((2000,), start, dtype=dtype))
    first, lr = x[0].item(), 1e-4 * abs(start)
    optimizer = wf.Adam([x], lr=lr, state_dtype=state_dtype, backend=backend)
    x.grad = torch.ones_like(x)
    x.grad[0] = 0
    for _ in range(300):
        optimizer.step()
    assert x[0].item() == first
    assert first - x[1:].double().mean().item() == pytest.approx(300 * lr, rel=0.12)


@some_builds
def test_a_step_follows_replaced_and_reused_tensors(build):
    (param,), buffer = parameters(SHAPE), torch.empty(SHAPE)
    optimizer = build([param])
    for step in range(4):
        param.grad = buffer.copy_(noise(SHAPE, step))
        param.data = param.data.clone() if step == 2 else param.data
        version = param._version
        optimizer.step()
        assert param._version > version
        identical(buffer, noise(SHAPE, step))
    identical([param.detach()], feed(build(parameters(SHAPE)), 4))


@every_elementwise_build
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_gradient_entry_shows_and_stays_in_its_element(build, bad):
    def with_entry(value):
        optimizer = build(parameters((600,)))
        feed(optimizer, [0])
        feed(optimizer, [1], lambda grad: grad.index_fill(0, torch.tensor(7), value))
        return feed(optimizer, [2, 3])[0]

    poisoned, clean = with_entry(bad), with_entry(0)
    assert (~poisoned.isfinite()).nonzero().tolist() == [[7]]
    identical(poisoned[8:], clean[8:])


@pytest.mark.parametrize("name", sorted(SETS.keys() - {"Box"}))
@pytest.mark.parametrize("bad", [math.nan, -math.inf, 1e30])
def test_a_bad_entry_that_a_set_would_spread_is_refused(name, bad, backend):
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 7))
    optimizer = wf.SGD(model.named_parameters(), constraint=SETS[name](), backend=backend)
    feed(optimizer, 2)
    before = snapshot(optimizer)
    model[1].weight.grad[2, 3] = bad
    with pytest.raises(RuntimeError, match=rf"1\.weight: .* NaN.* {name}"):
        optimizer.step()
    identical(snapshot(optimizer), before)


def resize(param):
    param.data = torch.zeros(50)
    param.grad = torch.zeros(50)


REFUSALS = {
    "sparse": lambda param: setattr(param, "grad", param.grad.to_sparse()),
    "but its '.*' has": resize,
    "its gradient has": lambda param: setattr(param, "data", torch.zeros(50)),
    "freed": lambda param: param.grad.untyped_storage().resize_(0),
    "share one place": lambda param: setattr(param, "data", torch.zeros(1).expand(37)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refused_step_changes_nothing(cause, backend):
    good, bad = parameters()
    optimizer = wf.FWAdaBound([{"params": [good]}, {"params": [bad]}], backend=backend)
    feed(optimizer, 2)
    REFUSALS[cause](bad)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"parameter 0 of group 1: .*{cause}"):
        optimizer.step()
    identical(snapshot(optimizer), before)


def test_what_a_kernel_cannot_address_takes_the_plain_path():
    class Tagged(torch.Tensor):
        pass

    (plain,), (number,) = parameters((9,)), parameters((9,), dtype=torch.complex64)
    tagged = plain.detach().clone().as_subclass(Tagged).requires_grad_()
    meta = nn.Parameter(torch.empty(9, device="meta"))
    grads = [noise(9, 0), noise(9, 0, torch.complex64).conj(), torch.empty_like(meta)]
    expected = [(x - g).detach() for x, g in zip((plain, number), grads[:2], strict=True)]
    for param, grad in zip((tagged, number, meta), grads, strict=True):
        param.grad = grad
    optimizer = wf.SGD([tagged, number, meta], lr=1)
    optimizer.step()
    assert optimizer.backends() == {"torch", FASTEST}  # The conjugate gradient is copied.
    identical([tagged.detach().as_subclass(torch.Tensor), number.detach()], expected)


@every_build
def test_zero_gradients_leave_everything_finite(build):
    optimizer = build([nn.Parameter(torch.zeros(SHAPE))])
    feed(optimizer, 3, torch.zeros_like)
    assert all(value.isfinite().all() for value in snapshot(optimizer)[0].values())


@needs_kernels
def test_the_fused_step_allocates_no_tensor():
    optimizer = wf.FWAdaBound(parameters((300, 300)))
    feed(optimizer, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert "Optimizer.step#FWAdaBound.step" in [event.name for event in profile.events()]
    assert not any(event.cpu_memory_usage > 0 for event in profile.events())
