"""`distill`, and the measures that it trains on."""

import copy
import itertools

import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import wolfling as wf
from wolfling.compress import distill, distillation
from wolfling.compress import divergence as measures
from wolfling.compress.teacher import Teacher

pytestmark = pytest.mark.filterwarnings("error:Training took")


@pytest.fixture
def pair():
    """A student, its teacher and some inputs."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 20))
    return wf.prune(teacher, 0.7), teacher, torch.randn(128, 40) + 1


@torch.no_grad()
def error(student, teacher, example):
    found, expected = (zoo.run(copy.deepcopy(one).eval(), example) for one in (student, teacher))
    return sum(float((a - b).square().mean()) for a, b in zip(found, expected, strict=True))


def assert_equal(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*zoo.ZOO, "streaming", "experts"])
def test_the_student_gets_nearer_and_keeps_its_zeros(name):
    teacher, example = zoo.build(name)
    student = wf.prune(teacher, 0.7, data=[example], refit=False, min_size=0)
    start, original = copy.deepcopy(student), copy.deepcopy(teacher)
    assert distill(student, teacher, [example], epochs=8, lr=3e-4) is student
    assert error(student, teacher, example) < error(start, teacher, example)
    for old, new in zip(start.parameters(), student.parameters(), strict=True):
        assert new.grad is None
        assert new.ndim == 1 or not new[old == 0].any()
        assert new.requires_grad or torch.equal(old, new)
    assert all(map(torch.equal, student.buffers(), start.buffers()))
    assert_equal(teacher, original)


@pytest.mark.parametrize("kind", ["shrunk", "factorized"])
def test_a_student_of_other_layers_learns(pair, kind):
    _, teacher, x = pair
    if kind == "shrunk":
        student = wf.shrink(wf.prune(teacher, 0.5, by="filter"), x[:2])
    else:
        student = wf.factorize(teacher, rank=8)
    before = error(student, teacher, x)
    distill(student, teacher, [(batch, None) for batch in x.split(16)], lr=3e-3)
    assert error(student, teacher, x) < 0.7 * before
    assert student.training
    assert teacher.training


def test_it_takes_the_steps_of_a_plain_loop(pair):
    student, teacher, x = pair
    plain = copy.deepcopy(student).eval()
    optimizer = torch.optim.Adam(plain.parameters(), betas=(0.9, 0.98), eps=1e-12)
    for factor in (1, 1, 2 / 3, 1 / 3):
        optimizer.param_groups[0]["lr"] = 1e-3 * factor
        optimizer.zero_grad()
        logs = [(model(x) / 3).log_softmax(1) for model in (plain, teacher.eval())]
        functional.kl_div(*logs, reduction="batchmean", log_target=True).backward()
        for layer in (plain[0], plain[3]):
            layer.weight.grad *= layer.weight != 0
        optimizer.step()
    distill(student, teacher, [x], lr=1e-3, loss="kl", temperature=3)
    torch.testing.assert_close(student.state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("loss", ["both", "kl", "mse", functional.l1_loss])
def test_each_loss_fits_a_single_output(loss):
    torch.manual_seed(0)
    student, teacher, x = nn.Linear(8, 1), nn.Linear(8, 1), torch.randn(64, 8)
    distill(student, teacher, [x], steps=60, lr=0.05, loss=loss)
    assert error(student, teacher, x) < 2e-3


def test_the_teacher_sees_each_example_once_however_they_are_shuffled(pair):
    student, teacher, x = pair
    seen, uncached = [], copy.deepcopy(student)
    teacher.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    distill(student, teacher, DataLoader(x, 16, shuffle=True))
    assert seen.count(16) == 8

    def by_batch(found, expected):
        return measures.divergence(found, expected)

    distill(uncached, teacher, DataLoader(x, 16, shuffle=True), loss=by_batch)
    torch.testing.assert_close(student.state_dict(), uncached.state_dict())


def test_an_iterator_serves_every_epoch_and_a_seed_decides_the_order(pair):
    student, teacher, x = pair
    state = torch.get_rng_state()
    first, second, third = (
        distill(copy.deepcopy(student), teacher, data, seed=seed)
        for data, seed in ((x.split(16), 1), (iter(x.split(16)), 1), (x.split(16), 2))
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert_equal(first, second)
    assert not torch.equal(first[0].weight, third[0].weight)


def test_an_endless_stream_needs_steps(pair, monkeypatch):
    student, teacher, x = pair
    monkeypatch.setattr(distillation, "_KEPT_BATCHES", 10)
    with pytest.raises(ValueError, match="Pass steps="):
        distill(student, teacher, itertools.repeat(x))
    before = error(student, teacher, x)
    assert error(distill(student, teacher, itertools.repeat(x), steps=9), teacher, x) < before


def test_an_interrupt_leaves_what_was_learned(pair):
    student, teacher, x = pair
    start = copy.deepcopy(student)

    def interrupted():
        yield from itertools.repeat(x, 20)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        distill(student, teacher, interrupted(), steps=100)
    assert error(student, teacher, x) < error(start, teacher, x)
    assert torch.equal(student[0].weight == 0, start[0].weight == 0)
    assert student.training


def test_harm_is_undone(pair):
    student, teacher, x = pair
    start = copy.deepcopy(student)
    with pytest.warns(UserWarning, match="has its weights back"):
        distill(student, teacher, [x], lr=10)
    with pytest.raises(ValueError, match="NaN or infinite"):
        distill(student, teacher, [x * torch.nan])
    assert_equal(student, start)


def test_padding_and_labels_in_a_hugging_face_batch_change_nothing():
    teacher, batch = zoo.build("gpt2")
    padded = batch["input_ids"].where(batch["attention_mask"] == 1, 5)
    other = batch | {"input_ids": padded, "labels": padded}
    students = [distill(wf.prune(teacher, 0.7), teacher, [one]) for one in (batch, other)]
    torch.testing.assert_close(*(student.state_dict() for student in students), atol=1e-4, rtol=0)


def test_a_large_student_learns_under_autocast_and_stays_in_float32(pair, monkeypatch):
    student, teacher, x = pair
    monkeypatch.setattr(distillation, "_BFLOAT16_WEIGHTS", 0)
    monkeypatch.setattr(distillation, "cpu_has_bfloat16", lambda: True)
    before, types = error(student, teacher, x), []
    student.register_forward_hook(lambda *call: types.append(call[2].dtype))
    distill(student, teacher, [x], epochs=10)
    assert types.count(torch.bfloat16) >= 10
    assert student[0].weight.dtype == torch.float32
    assert error(student, teacher, x) < before


def test_the_random_direction_has_the_divergences_curvature():
    torch.manual_seed(0)
    rows, change = 3 * torch.randn(5, 7).double(), 1e-3 * torch.randn(5, 7).double()
    squares = [(measures.random_direction(rows) * change).sum() ** 2 for _ in range(1500)]
    expected = 2 * measures.divergence(rows + change, rows)
    torch.testing.assert_close(torch.stack(squares).mean(), expected, rtol=0.1, atol=0)


def test_masked_logits_give_a_finite_gradient():
    found = torch.tensor([[1.0, 2.0, 0.0]], requires_grad=True)
    mask = torch.tensor([0, 0, -torch.inf])
    measures.divergence(found + mask, torch.tensor([[2.0, 1.0, 0.0]]) + mask).backward()
    assert found.grad[0].sign().tolist() == [-1, 1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda teacher: {"student": teacher}, "shares 0.weight with the teacher"),
        (lambda _: {"student": nn.Linear(40, 3)}, r"shapes \[\(128, 3\)\], and the teacher"),
        (lambda _: {"student": nn.Linear(40, 20).requires_grad_(False)}, "nothing to train"),
        (lambda _: {"data": []}, "no batches"),
        (lambda _: {"epochs": 0}, "at least 1"),
        (lambda _: {"lr": -1}, "lr must be"),
        (lambda _: {"loss": "l1"}, "loss must be one of"),
    ],
)
def test_bad_arguments_are_named(pair, change, message):
    student, teacher, x = pair
    with pytest.raises(ValueError, match=message):
        distill(**{"student": student, "teacher": teacher, "data": [x]} | change(teacher))


def test_a_state_with_as_many_layers_as_examples_is_not_taken_apart_by_layer():
    torch.manual_seed(0)
    teacher, x = nn.GRU(8, 24, 2, batch_first=True), torch.randn(4, 3, 8)
    remembering = Teacher(teacher, x[:2], gives_all=False)
    for batch in (x[:2], x[2:], x[1:3]):
        torch.testing.assert_close(remembering(batch), list(teacher(batch)))
