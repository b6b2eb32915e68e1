"""`prune(data=...)`, against least squares in float64 and against pruning by magnitude."""

import copy
import itertools

import pytest
import torch
import zoo
from torch import nn
from tqdm.auto import tqdm

import wolfling as wf
from wolfling.compress.reconstruction import Reconstruction, draw_sample, maps, sample
from wolfling.compress.reconstruction.products import product_in
from wolfling.compress.reconstruction.tape import Replay, record
from wolfling.model.matrices import matrices

ALL_MODELS = [*zoo.ZOO, *zoo.UNUSUAL]


def inputs_like(example, count=96):
    if isinstance(example, dict):
        mask = example["attention_mask"].repeat(count // 4, 1)
        return {"input_ids": torch.randint(3, 90, mask.shape), "attention_mask": mask}
    shape = (count, *example.shape[1:])
    return torch.randn(shape) if example.is_floating_point() else torch.randint(90, shape)


def correlated(count, width=48):
    """Rows of a low rank plus noise, around a mean that is not zero."""
    mixing = torch.randn(12, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 12) @ mixing / 3 + 0.2 * torch.randn(count, width) + 0.5


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 24))


@torch.no_grad()
def error(pruned, model, example):
    found, expected = (zoo.run(copy.deepcopy(one), example) for one in (pruned, model))
    return sum(float((a - b).square().mean()) for a, b in zip(found, expected, strict=True))


def zeros(model):
    return sum(int((weight == 0).sum()) for weight in matrices(model))


def assert_equal(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_as_many_zeros_cost_less_than_by_magnitude(name):
    model, example = zoo.build(name)
    before, data = copy.deepcopy(model), [inputs_like(example, 48) for _ in range(3)]
    options = {"exclude": [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]}
    pruned = wf.prune(model, 0.6, data=iter(data), **options)
    plain = wf.prune(model, 0.6, data=data, refit=False, **options)
    unseen = inputs_like(example)
    assert zeros(pruned) == zeros(plain)
    assert error(pruned, model, unseen) < 0.7 * error(plain, model, unseen)
    assert_equal(model, before)


@pytest.mark.parametrize("name", ["resnet", "transformer_encoder", "gpt2", "lstm", "experts"])
def test_blocks_go_together_and_tables_stay(name):
    model, example = zoo.build(name)
    data = [inputs_like(example)]
    pruned, plain = (wf.prune(model, 0.6, by="block", data=data, refit=r) for r in (True, False))
    removed, total = 0, 0
    for weight, matrix in matrices(pruned).items():
        if isinstance(matrix.layer, nn.Embedding) or weight.numel() <= 1024:
            assert weight[1:].all()
            continue
        axis = 2 if weight.ndim == 3 else 1 - matrix.output_axis
        blocks = weight.movedim(axis, -1).reshape(-1, 4) == 0
        assert torch.equal(blocks.any(1), blocks.all(1))
        removed, total = removed + int(blocks.all(1).sum()), total + len(blocks)
    assert removed == round(0.6 * total)
    unseen = inputs_like(example)
    assert error(pruned, model, unseen) < 0.7 * error(plain, model, unseen)


@pytest.mark.parametrize("name", ["mobilenet", "concatenations", "bert", "lstm", "one_key_head"])
def test_channels_cost_less_than_by_magnitude_and_can_be_shrunk(name):
    model, example = zoo.build(name)
    found, data = wf.channels(model, example), [inputs_like(example)]
    pruned, plain = (wf.prune(model, 0.5, by=found, data=data, refit=r) for r in (True, False))
    small, unseen = wf.shrink(pruned, example), inputs_like(example)
    assert [w.shape for w in small.parameters()] == [
        w.shape for w in wf.shrink(plain, example).parameters()
    ]
    assert error(small, model, unseen) < 0.7 * error(plain, model, unseen)


def test_of_two_equal_channels_one_goes_and_the_other_does_its_work():
    model = perceptron()
    for tensor in (model[0].weight.data, model[0].bias.data):
        tensor[32:] = tensor[:32]
    pruned, x = wf.prune(model, 0.5, by="filter", data=[torch.randn(4000, 48)]), torch.randn(99, 48)
    assert pruned[2].weight.any(0).view(2, 32).sum(0).tolist() == [1] * 32
    assert error(pruned, model, x) < 1e-3 * model(x).var()


def test_the_kept_weights_are_near_the_least_squares_solution():
    torch.manual_seed(0)
    layer, x = nn.Linear(48, 30), correlated(4000)
    pruned = wf.prune(layer, 0.8, data=x.split(100))
    design, targets = torch.cat([x, torch.ones(4000, 1)], 1).double(), layer(x).detach().double()
    least = 0
    for row, target in zip(pruned.weight, targets.T, strict=True):
        kept = design[:, torch.cat([row != 0, torch.tensor([True])])]
        solution = torch.linalg.lstsq(kept, target[:, None]).solution[:, 0]
        least += float((kept @ solution - target).square().mean()) / 30
    assert least <= error(pruned, layer, x) < 1.05 * least


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(6, 5, bias=False), (2, 3, 6)),
        (nn.Conv1d(6, 4, 3, 2, padding=2, dilation=2, groups=2, bias=False), (2, 6, 9)),
        (nn.Conv2d(3, 4, (2, 3), (2, 1), padding=(0, 1), bias=False), (2, 3, 5, 6)),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=4, bias=False), (1, 4, 5, 5)),
        (nn.Conv3d(2, 3, 2, padding=1, bias=False), (2, 2, 3, 3, 3)),
        (nn.ConvTranspose1d(4, 6, 3, 2, 3, dilation=2, groups=2, bias=False), (2, 4, 7)),
        (nn.ConvTranspose2d(3, 4, (3, 2), 2, 1, output_padding=1, bias=False), (2, 3, 4, 5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_rows_of_inputs_times_the_weights_give_the_layers_results(layer, shape):
    tape = record(layer, torch.randn(shape))
    [(position, product)] = [
        (position, product)
        for position, step in enumerate(tape.steps)
        if (product := product_in(step, {layer.weight}))
    ]
    replay, results = Replay(tape, {}), []
    replay.run_to(position)
    inputs = product.inputs(replay.value(product.operand), torch.arange(product.rows))
    replay.run_step(lambda result: results.append(product.results(result)) or result)
    weight = product.weight.over(layer.weight).flatten(2)
    torch.testing.assert_close(torch.einsum("rgi,goi->rgo", inputs.flatten(2), weight), results[0])


@pytest.mark.parametrize("seed", range(21))
def test_a_replay_with_other_weights_gives_what_the_model_gives_with_them(seed):
    model, tokens = zoo.random_model(seed)[0], torch.randint(30, (6, 5))
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data *= 1 + 1e-3 * torch.randn_like(weight)
    tape = record(model, tokens)
    replay = Replay(tape, dict(zip(model.parameters(), other.parameters(), strict=True)))
    replay.run_to(len(tape.steps) // 2)
    replay.fork().run_to(len(tape.steps))
    replay.run_to(len(tape.steps))
    torch.testing.assert_close(list(map(replay.value, tape.outputs)), zoo.run(other, tokens))
    data = [torch.randint(30, (32, 5))]
    pruned, plain = (wf.prune(model, 0.5, data=data, refit=r, min_size=0) for r in (True, False))
    assert zeros(pruned) == zeros(plain)


@pytest.mark.parametrize("name", ["mobilenet", "transformer_encoder", "lstm", "experts"])
def test_every_matrix_but_a_table_is_fitted(name):
    model, example = zoo.build(name)
    weights = {w for w, matrix in matrices(model).items() if type(matrix.layer) is not nn.Embedding}
    drawn = draw_sample(model, [inputs_like(example)], weights)
    found = Reconstruction(model, drawn, weights, (), tqdm(disable=True))
    assert {one.weight.base for one in found.maps} == weights


def test_a_table_and_its_tied_head_are_pruned_by_magnitude_alone():
    model, example = zoo.build("tied")
    pruned = wf.prune(model, 0.7, data=[inputs_like(example) % 10])
    assert pruned[0].weight is pruned[-1].weight
    assert torch.equal(pruned[0].weight, wf.prune(model, 0.7)[0].weight)


def test_the_layer_that_matters_less_loses_more_unless_the_level_is_uniform():
    torch.manual_seed(0)
    model = zoo.Applied(lambda x, a, b: a(x) + b(x) / 30, nn.Linear(48, 40), nn.Linear(48, 40))
    data = [correlated(2000)]
    split, uniform = (wf.prune(model, 0.6, data=data, uniform=u) for u in (False, True))
    assert [zeros(layer) for layer in uniform.layers] == [1152, 1152]
    assert zeros(split.layers[1]) > 1.5 * zeros(split.layers[0])
    assert error(split, model, data[0]) < 0.7 * error(uniform, model, data[0])


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_what_stands_in_the_padding_changes_nothing(name):
    model, example = zoo.build(name)
    batch = inputs_like(example)
    other = batch | {"input_ids": batch["input_ids"].where(batch["attention_mask"] == 1, 5)}
    assert_equal(*(wf.prune(model, 0.6, data=[one]) for one in (batch, other)))


@pytest.mark.parametrize("count", [1, 2, 5, 16, 20, 40])
@pytest.mark.parametrize("level", [0.3, 0.9])
def test_too_little_data_is_no_worse_than_none(count, level):
    model, unseen = perceptron(), correlated(1000)
    pruned = wf.prune(model, level, data=[correlated(count)])
    assert error(pruned, model, unseen) <= error(wf.prune(model, level), model, unseen)


def test_a_tiny_level_changes_next_to_nothing():
    model, example = zoo.build("resnet")
    pruned = wf.prune(model, 0.001, data=[inputs_like(example, 20)])
    torch.testing.assert_close(pruned(example), model(example), atol=1e-4, rtol=0)


@pytest.mark.parametrize("by", ["weight", "block"])
def test_zeros_stay_zero(by):
    data = [correlated(300)]
    sparse = wf.prune(perceptron(), 0.5)
    again = wf.prune(sparse, 0.7, by=by, data=data)
    assert not any(again[i].weight[sparse[i].weight == 0].any() for i in (0, 2))
    assert_equal(wf.prune(sparse, 0.5, data=data), sparse)


def test_at_the_full_level_nothing_is_left():
    assert zeros(wf.prune(perceptron(), 1, data=[correlated(300)])) == 64 * (48 + 24)


def test_excluded_tensors_do_not_change():
    model = perceptron()
    pruned = wf.prune(model, 0.7, data=[correlated(300)], exclude=["0.bias", model[2]])
    assert torch.equal(pruned[0].bias, model[0].bias)
    assert_equal(pruned[2], model[2])


def test_a_seed_decides_the_result_and_the_callers_generator_is_left():
    model = perceptron()
    loader = torch.utils.data.DataLoader(correlated(200), 16, shuffle=True)
    state = torch.get_rng_state()
    first, other = (wf.prune(model, 0.7, data=loader, seed=seed) for seed in (1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert_equal(first, wf.prune(model, 0.7, data=loader, seed=1))
    assert not torch.equal(first[0].weight, other[0].weight)


def test_the_sample_is_bounded_and_drawn_from_all_of_sorted_data(monkeypatch):
    monkeypatch.setattr(sample, "ROWS", 400)
    model = perceptron()
    weights = set(matrices(model))
    ordered = torch.arange(20_000.0)[:, None].expand(-1, 48)
    for data in (iter(ordered.split(100)), [ordered]):
        drawn = draw_sample(model, data, weights)
        values = torch.cat(drawn.fitting + drawn.held_out)[:, 0]
        assert len(values.unique()) == len(values) == 400
        assert values.histc(4, 0, 20_000).min() > 60
    endless = draw_sample(model, itertools.repeat(ordered[:2]), weights)
    assert sum(map(len, endless.fitting)) == 350


def test_sequences_with_time_first_are_kept_in_one_piece():
    model = zoo.Applied(lambda x, rnn: rnn(x)[0], nn.GRU(8, 40))
    steps = torch.arange(6.0)[:, None, None] + torch.rand(6, 64, 8)
    drawn = draw_sample(model, [steps], set(matrices(model)))
    assert all(torch.equal(x.floor()[:, 0, 0], torch.arange(6.0)) for x in drawn.fitting)
    assert sum(x.shape[1] for x in drawn.fitting) == 56


def test_a_wide_layer_is_fitted_in_parts(monkeypatch):
    monkeypatch.setattr(maps, "WIDEST", 20)
    model, x = perceptron(), correlated(1000)
    pruned, plain = wf.prune(model, 0.7, by="block", data=[x]), wf.prune(model, 0.7, by="block")
    assert zeros(pruned) == zeros(plain)
    assert error(pruned, model, x) < 0.5 * error(plain, model, x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_types_are_kept(dtype):
    model, x = perceptron().to(dtype), correlated(500).to(dtype)
    pruned = wf.prune(model, 0.7, data=[x])
    assert {weight.dtype for weight in pruned.parameters()} == {dtype}
    assert error(pruned, model, x) < 0.5 * error(wf.prune(model, 0.7), model, x)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    model, x = perceptron(), correlated(300)
    with mode():
        pruned = wf.prune(model, 0.7, data=[x.clone()])
    assert_equal(pruned, wf.prune(model, 0.7, data=[x]))


def test_a_model_that_returns_classes_is_fitted_too():
    model, x = zoo.Applied(lambda x, body: body(x).argmax(1), perceptron()), correlated(1000)
    pruned, plain = wf.prune(model, 0.8, data=[x]), wf.prune(model, 0.8)
    assert (pruned(x) != model(x)).sum() < 0.7 * (plain(x) != model(x)).sum()


def test_progress_is_shown_on_request(capsys):
    wf.prune(perceptron(), 0.5, data=[correlated(50)])
    assert not capsys.readouterr().err
    wf.prune(perceptron(), 0.5, data=[correlated(50)], progress=True)
    assert "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "no batches"), ([torch.full((50, 48), torch.nan)], "NaN"), (torch.ones(9, 48), "split")],
)
def test_bad_data_is_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wf.prune(perceptron(), 0.5, data=data)


def test_one_example_cannot_be_checked_and_so_is_not_fitted():
    model, example = zoo.build("resnet")
    assert_equal(*(wf.prune(model, 0.5, data=[example[:1]], refit=r) for r in (True, False)))


def test_a_model_that_was_trained_to_be_pruned_loses_no_more_than_by_magnitude():
    model, x = perceptron(), correlated(600)
    labels = model(x).argmax(1)
    optimizer = wf.Adam(wf.sparse_groups(model, 0.9, ramp=20), lr=5e-3)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    pruned, unseen = wf.prune(model, 0.9, data=[x]), correlated(600)
    assert error(pruned, model, unseen) <= error(wf.prune(model, 0.9), model, unseen)
