"""`Sparsity(by=channels)`, against torch's AdamW with masks written out by hand."""

import copy
import io
import json

import pytest
import torch
import zoo
from torch import nn

import wolfling as wf


def step(model, optimizer, example):
    optimizer.zero_grad()
    sum((output - 1).square().mean() for output in zoo.run(model, example)).backward()
    optimizer.step()


def start(name, make=wf.AdamW, level=0.5, total_steps=8, **options):
    model, example = zoo.build(name)
    sparsity = wf.Sparsity(level, total_steps, by=wf.channels(model, example))
    return model, make(model.parameters(), lr=1e-2, sparsity=sparsity, **options), example


def widths(model, example):
    return [group.width for group in wf.channels(wf.shrink(model, example), example)]


def test_it_is_adamw_with_masks_chosen_by_the_readers_second_moment():
    model = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 20)).double()
    twin, example = copy.deepcopy(model), torch.randn(16, 30).double()
    sparsity = wf.Sparsity(0.6, 12, by=wf.channels(model, example))
    ours, theirs = (
        wf.AdamW(model.parameters(), sparsity=sparsity),
        torch.optim.AdamW(twin.parameters()),
    )
    maker, reader, gone = twin[0].weight, twin[2].weight, torch.zeros(40, dtype=torch.bool)
    for t in range(1, 11):
        if moment := theirs.state.get(reader):
            scores = (moment["exp_avg_sq"] * reader.square()).sum(0)
        else:
            scores = reader.square().sum(0) * maker.square().sum(1)
        count = round(24 * (1 - (1 - min(1, t / 6)) ** 3))
        gone[scores.masked_fill(gone, -1).argsort()[:count]] = True
        step(model, ours, example)
        step(twin, theirs, example)
        maker.data[gone], reader.data[:, gone] = 0, 0
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@zoo.every_model
def test_the_level_holds_from_the_middle_on_unless_a_frozen_layer_reads_the_group(name):
    model, optimizer, example = start(name, total_steps=4)
    expected = [group.width // 2 for group in wf.channels(model, example)]
    expected[0] *= 1 + (name == "lora")
    for _ in range(3):
        step(model, optimizer, example)
    assert widths(model, example) == expected
    frozen = [
        (p, q) for p, q in zip(model.parameters(), zoo.build(name)[0].parameters(), strict=True)
    ]
    assert all(torch.equal(p, q) for p, q in frozen if not p.requires_grad)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (wf.AdamW, {"ema": 0.9, "max_grad_norm": 1}),
        (wf.AdamW, {"state_dtype": torch.int8}),
        (wf.SGD, {"momentum": 0.9, "backend": "torch"}),
        (wf.FWAdaBound, {}),
        (wf.Muon, {}),
        (wf.RMSprop, {"constraint": wf.L2Ball()}),
    ],
)
def test_a_run_resumes_bit_for_bit_from_plain_data(make, options):
    model, optimizer, example = start("resnet", make, **options)
    for _ in range(2):
        step(model, optimizer, example)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    twin, resumed, _ = start("resnet", make, level=0.1, **options)
    file.seek(0)
    for part, saved in zip((twin, resumed), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    for _ in range(3):
        step(model, optimizer, example)
        step(twin, resumed, example)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert widths(twin, example) == [8, 8, 16, 16]


def test_a_refused_step_and_a_rate_of_zero_change_nothing():
    model, optimizer, example = start("two_heads")
    step(model, optimizer, example)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["param_groups"]])
    with pytest.raises(RuntimeError, match="NaN"):
        step(model, optimizer, example * torch.nan)
    optimizer.param_groups[0]["lr"] = 0.0
    step(model, optimizer, example)
    optimizer.param_groups[0]["lr"] = 1e-2
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == before[1]


def test_without_a_ramp_a_pruned_model_keeps_its_dead_channels():
    model, example = zoo.build("two_heads")
    model = wf.prune(model, 0.5, by=(found := wf.channels(model, example)))
    dead, sparsity = model.boxes.weight == 0, wf.Sparsity(0.5, 0, by=found)
    optimizer = wf.Adam(model.parameters(), lr=0.1, sparsity=sparsity)
    for _ in range(2):
        step(model, optimizer, example)
    assert torch.equal(model.boxes.weight == 0, dead)


def test_a_dense_runs_checkpoint_starts_the_ramp():
    model, optimizer, example = start("two_heads")
    for _ in range(4):
        step(model, optimizer, example)
    dense = zoo.build("two_heads")[0]
    step(dense, plain := torch.optim.AdamW(dense.parameters()), example)
    model.load_state_dict(dense.state_dict())
    optimizer.load_state_dict(plain.state_dict())
    step(model, optimizer, example)
    assert widths(model, example) == [64 - 18] * 2


@pytest.mark.parametrize("how", ["exclude", "group"])
def test_a_spared_layer_keeps_its_groups_whole_and_an_added_group_joins_in(how):
    model, example = zoo.build("two_heads")
    found = wf.Channels.from_dict(json.loads(json.dumps(wf.channels(model, example).to_dict())))
    sparsity = wf.Sparsity(0.5, 0, by=found, exclude="boxes" if how == "exclude" else ())
    head = {"params": model.boxes.named_parameters("boxes")}
    head |= {"sparsity": None} if how == "group" else {}
    rest = [(n, p) for n, p in model.named_parameters() if not n.startswith("boxes")]
    optimizer = wf.Adam([{"params": rest}, head], sparsity=sparsity)
    optimizer.add_param_group({"params": [("more", nn.Parameter(torch.ones(2)))]})
    step(model, optimizer, example)
    assert widths(model, example) == [32, 64]
    assert {tensor.level for tensor in wf.diagnose(optimizer)} == {0.5}


def test_what_cannot_work_is_refused():
    model, optimizer, example = start("two_heads")
    found = wf.channels(model, example)
    with pytest.raises(ValueError, match=r"wf\.channels\(model, example\), not 'filter'"):
        wf.Sparsity(0.5, 9, by="filter")
    with pytest.raises(ValueError, match="another model"):
        wf.Adam(zoo.build("frozen")[0].parameters(), sparsity=wf.Sparsity(0.5, 9, by=found))
    with pytest.raises(ValueError, match="covers nothing"):
        wf.Adam(model.parameters(), sparsity=wf.Sparsity(0.5, 9, by=found, exclude="body"))
    saved = optimizer.state_dict()
    saved["param_groups"][0]["sparsity_removed"] = "[[64], []]"
    with pytest.raises(ValueError, match="does not list channels"):
        optimizer.load_state_dict(saved)
