"""What schedulers, wrappers and users' own code do to an optimizer."""

import copy
import os

import pytest
import torch
from support import SETS, feed, identical, noise, parameters, params_of, python, snapshot
from torch import nn
from torch.optim import lr_scheduler

import wolfling as wf

SCHEDULES = {
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, end_factor=0.0, total_iters=10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=11, anneal_strategy="linear", max_momentum=0.999
    ),
    "overshoot": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 8.5),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_schedulers_values_never_stop_a_run_or_a_load(name, schedule):
    def train(library):
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(library, name)(parameters(), **options)
        scheduler = SCHEDULES[schedule](optimizer)
        for step in range(11):
            feed(optimizer, [step])
            scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())
        return feed(optimizer, [11])

    torch.testing.assert_close(train(wf), train(torch.optim), rtol=1e-4, atol=1e-5)


def test_a_rate_below_zero_does_not_leave_a_set():
    optimizer = wf.FWAdaBound(parameters(), constraint=wf.L2Ball(radius=0.1))
    before = copy.deepcopy(feed(optimizer, 2))
    optimizer.param_groups[0]["lr"] = 0.3 - 0.1 - 0.2
    identical(feed(optimizer, 1), before)
    optimizer.param_groups[0].update(lr=-0.1, initial_lr=1)
    identical(feed(optimizer, 1), before)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("shape", [(16, 1, 3, 3), (16, 8, 1, 1)])
def test_dimensions_of_size_one_in_channels_last(name, shape, backend):
    def run(arrange):
        (x,) = parameters(shape)
        x.data = arrange(x.data)
        optimizer = wf.SGD([x], lr=0.1, constraint=SETS[name](), backend=backend)
        return feed(optimizer, 2, arrange)

    def channels_last(x):
        return torch.empty(shape, memory_format=torch.channels_last).copy_(x)

    torch.testing.assert_close(run(channels_last), run(lambda x: x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("constraint", [wf.L2Ball(scale=2), wf.Box(), wf.KSupport(0.1, min_size=0)])
@pytest.mark.parametrize("change", ["dtype", "a new field", "an equal set"])
def test_a_resumed_tensor_keeps_its_radius(constraint, change):
    first = wf.Adam(parameters((30, 9)), lr=0.1, constraint=constraint)
    if change != "dtype":  # As a release that lacked the last field wrote it.
        text = first.param_groups[0]["constraint"]
        first.param_groups[0]["constraint"] = text[: text.rindex(",")] + "}"
        if isinstance(constraint, wf.KSupport):
            first.param_groups[0]["constraint"] = text.replace(" ", "")
    (weights,), saved = feed(first, 5), copy.deepcopy(first.state_dict())
    resumed = wf.Adam([nn.Parameter(weights.bfloat16() if change == "dtype" else weights.clone())])
    resumed.load_state_dict(saved)
    if change == "an equal set":
        resumed.param_groups[0]["constraint"] = constraint
    radii = [feed(one, [5]) and wf.diagnose(one)[0].radius for one in (first, resumed)]
    assert radii[1] == pytest.approx(radii[0], rel=1e-2 if constraint.per_weight else 1e-6)


def test_the_default_box_grows_and_a_named_one_does_not(backend):
    def bias(**options):
        x = nn.Parameter(torch.zeros(1))
        optimizer = wf.FWAdaBound([x], backend=backend, **options)
        for _ in range(600):
            x.grad = x.detach() - 100
            optimizer.step()
        return x.item(), wf.diagnose(optimizer)[0].fill

    assert bias() == pytest.approx((100, 0.5), abs=0.01)
    assert bias(constraint=wf.Box()) == pytest.approx((10, 1), abs=0.01)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_share_their_state_as_in_torch():
    code = """
import os, torch, wolfling as wf
for library in (wf, torch.optim):
    x, y = (torch.ones(4, requires_grad=True).share_memory_() for _ in range(2))
    (adagrad := library.Adagrad([x])).share_memory()
    adam = library.Adam([y])
    state = {"step": torch.zeros(()), "exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    adam.state[y].update({name: value.share_memory_() for name, value in state.items()})
    for worker in range(2):
        if not (child := os.fork()):
            x.grad = y.grad = torch.full((4,), worker + 1.0)
            adagrad.step(), adam.step()
            os._exit(0)
        os.waitpid(child, 0)
    print(state["step"].item(), f"{x[0]:.5f} {y[0]:.5f}")
"""
    ours, theirs = python(code).splitlines()
    assert ours == theirs
    assert ours.startswith("2.0")


def test_shared_state_is_never_silently_made_private():
    (x,) = parameters((5,), dtype=torch.bfloat16)
    optimizer = wf.SGD([x], momentum=0.9)
    optimizer.state[x]["momentum_buffer"] = torch.zeros_like(x).share_memory_()
    with pytest.raises(RuntimeError, match="shared memory"):
        feed(optimizer, 1)


def test_others_keys_are_left_alone():
    own = {"beta1": 0.5, "format": "nchw", "optimizer": "mine", "lookahead_alpha": 0.5}
    first, second = (wf.Adam([{"params": parameters(), **own}]) for _ in range(2))
    first.defaults["lookahead_alpha"] = 0.5
    first.add_param_group({"params": []})
    second.add_param_group({"params": []})
    identical(feed(first, 2), feed(wf.Adam(parameters()), 2))
    second.load_state_dict(first.state_dict())
    assert all(one.param_groups[0].items() >= own.items() for one in (first, second))
    with pytest.raises(ValueError, match="comes from Adam, not from NAdam"):
        wf.NAdam([{"params": parameters()}, {"params": []}]).load_state_dict(first.state_dict())


def test_a_subclass_and_its_parent_load_each_others_checkpoints():
    class Logging(wf.AdamW):
        pass

    parent, child = wf.AdamW(parameters()), Logging(parameters())
    feed(parent, 2)
    child.load_state_dict(parent.state_dict())
    parent.load_state_dict(child.state_dict())
    assert child.state[params_of(child)[0]]["step"] == 2
    with pytest.raises(ValueError, match="comes from Adam, not from AdamW"):
        child.load_state_dict(wf.Adam(parameters()).state_dict())


def each_value(change):
    def edit(state):
        state.update({k: change(v) for k, v in state.items() if torch.is_tensor(v) and v.ndim})

    return edit


EDITS = {
    "reordered": lambda state: state.update(exp_avg=state["exp_avg"].flip(0)),
    "reordered in place": lambda state: state["exp_avg"].copy_(state["exp_avg"].flip(0)),
    "cast": each_value(lambda value: value.float()),
    "all cast": each_value(lambda value: value.double()),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("after_a_load", [False, True])
def test_int8_codes_are_never_read_as_values(edit, after_a_load, backend):
    optimizer = wf.Adam(params := parameters((30, 40)), state_dtype=torch.int8, backend=backend)
    feed(optimizer, 2)
    if after_a_load:
        optimizer.load_state_dict(optimizer.state_dict())
    EDITS[edit](optimizer.state[params[0]])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="int8 codes, not values"):
        optimizer.step()
    identical(snapshot(optimizer), before)


def test_int8_state_may_be_moved_whole_or_zeroed(backend):
    def run(edit, state_dtype=torch.int8):
        optimizer = wf.Adam(
            params := parameters((30, 40)), state_dtype=state_dtype, backend=backend
        )
        feed(optimizer, 2)
        edit(optimizer.state[params[0]])
        before = params[0].detach().clone()
        return feed(optimizer, [2])[0] - before

    identical(run(each_value(torch.clone)), run(len))
    zeroed = [run(lambda s: s["exp_avg"].zero_(), dtype) for dtype in (torch.int8, torch.float32)]
    torch.testing.assert_close(*zeroed, rtol=0.1, atol=0)


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_torch_cannot_step_with_an_int8_checkpoint(name, options):
    ours = getattr(wf, name)(parameters(), state_dtype=torch.int8, **options)
    feed(ours, 2)
    theirs = getattr(torch.optim, name)(parameters(), **options)
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(RuntimeError, match="shape"):
        feed(theirs, 1)
    identical(params_of(theirs), parameters())


@pytest.mark.parametrize(
    "options",
    [{"constraint": wf.KSupport(0.1, min_size=0)}, {"sparsity": wf.Sparsity(0.5, 9, min_size=0)}],
)
def test_a_group_that_has_been_flattened_is_refused(options):
    optimizer = wf.Adam(params := parameters(), **options)
    optimizer.param_groups[0]["params"] = [nn.Parameter(nn.utils.parameters_to_vector(params))]
    with pytest.raises(RuntimeError, match="replaced by a flat one"):
        feed(optimizer, 1)


def test_diagnose_sees_through_accelerate():
    accelerate = pytest.importorskip("accelerate")
    optimizer = wf.FWAdaBound(parameters())
    feed(optimizer, 1)
    assert wf.diagnose(accelerate.Accelerator(cpu=True).prepare(optimizer)) == wf.diagnose(
        optimizer
    )
    with pytest.raises(TypeError, match="needs a wolfling optimizer"):
        wf.diagnose(torch.optim.Adam(parameters()))


def test_a_step_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    optimizer = wf.Adam(parameters())
    feed(optimizer, 1)
    monkeypatch.setattr(optimizer._stepper, "_is_on_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()


def test_a_group_can_name_its_rule_and_a_multiple_of_the_rate(backend):
    def groups():
        rules = [{}, {"rule": wf.SGD, "momentum": 0.5}, {"rule": "RMSprop", "lr_multiple": 2}]
        return [{"params": parameters(), **own} for own in rules]

    mixed = wf.Adam(groups(), lr=0.01, eps=1e-3, backend=backend)
    feed(mixed, 2)
    resumed = wf.Adam([{"params": copy.deepcopy(g["params"])} for g in mixed.param_groups])
    resumed.load_state_dict(mixed.state_dict())
    separate = [
        torch.optim.Adam(parameters(), lr=0.01, eps=1e-3),
        torch.optim.SGD(parameters(), lr=0.01, momentum=0.5),
        torch.optim.RMSprop(parameters(), lr=0.02),
    ]
    torch.testing.assert_close(feed(resumed, [2]), [x for one in separate for x in feed(one, 3)])
    with pytest.raises(ValueError, match="rule must be"):
        mixed.add_param_group({"params": [nn.Parameter(noise(3, 0))], "rule": "Lion9"})


def test_lazy_layers_and_groups_that_lose_tensors_are_not_taken_for_flattened():
    model = nn.LazyLinear(3)
    optimizer = wf.FWAdaBound(model.parameters())
    optimizer.step()
    model(torch.ones(2, 5))
    feed(optimizer, 1)
    other = wf.FWAdaBound(params := parameters())
    other.param_groups[0]["params"] = params[1:]
    identical(feed(other, 2), feed(wf.FWAdaBound(parameters()), 2)[1:])
