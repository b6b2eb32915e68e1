"""The loop does what a hand-written one does."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from wolfling.lab import evaluate, train
from wolfling.lab.errors import InputError
from wolfling.lab.training import seed_generators

ADAM = partial(torch.optim.Adam, lr=0.03)


def test_it_matches_a_hand_written_loop(toy):
    seed_generators(5)
    model = toy.model()
    optimizer = ADAM(model.parameters())
    for epoch in range(4):
        seed_generators(5, epoch + 1)
        for step, (inputs, labels) in enumerate(toy.train, 5 * epoch):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 20)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    trained = train(replace(toy, clip=0.1), ADAM, seed=5).model
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_scores_weigh_a_short_last_batch_by_its_size(toy):
    model = train(toy, ADAM).model
    inputs, labels = toy.test.dataset.tensors
    loss = torch.nn.functional.cross_entropy(model(inputs), labels).item()
    accuracy = 100 * (model(inputs).argmax(1) == labels).float().mean().item()
    assert evaluate(model, toy, toy.test) == pytest.approx({"loss": loss, "accuracy": accuracy})
    scores = evaluate(model, replace(toy, metric="perplexity"), toy.test)
    assert scores["perplexity"] == pytest.approx(math.exp(loss))


def test_after_step_sees_every_step(toy):
    seen = []
    train(toy, ADAM, after_step=lambda run: seen.append((run.steps, run.total_steps)))
    assert seen == [(step, 20) for step in range(1, 21)]


class Refusing(torch.optim.SGD):
    def step(self):
        raise RuntimeError("refused")


def test_a_refused_step_is_divergence_only_if_the_gradient_overflowed(toy):
    steep = replace(toy, loss=lambda outputs, _: (0 * outputs).sqrt().sum())
    assert train(steep, Refusing).history.diverged
    with pytest.raises(RuntimeError, match="refused"):
        train(toy, Refusing)


def test_accuracy_of_a_regression_is_refused(toy):
    batches = [(torch.ones(2, 4), torch.ones(2, 2))]
    with pytest.raises(InputError, match='metric="loss"'):
        train(replace(toy, train=batches, loss=torch.nn.functional.mse_loss), ADAM)


def scores_of(outputs, targets, toy, **changes):
    return evaluate(
        torch.nn.Identity(), replace(toy, **changes), list(zip(outputs, targets, strict=True))
    )


@pytest.mark.parametrize("padding", [-100, 0])
def test_targets_that_the_loss_ignores_are_not_scored(toy, padding):
    outputs, targets = torch.randn(2, 6, 3), torch.randint(1, 3, (2, 6))
    targets[0, 1:] = padding
    loss, kept = torch.nn.CrossEntropyLoss(ignore_index=padding), targets != padding
    accuracy = 100 * (outputs[kept].argmax(1) == targets[kept]).float().mean().item()
    expected = {"loss": loss(outputs[kept], targets[kept]).item(), "accuracy": accuracy}
    assert scores_of(outputs, targets, toy, loss=loss) == pytest.approx(expected)


def test_classes_may_lie_along_the_last_dimension(toy):
    targets = torch.randint(5, (1, 4, 1))
    outputs = torch.nn.functional.one_hot(targets, 5).float()
    assert scores_of(outputs, targets, toy, loss=lambda x, _: x.sum())["accuracy"] == 100


@pytest.mark.parametrize(("outputs", "targets"), [((1, 4, 1), (1, 4)), ((1, 4, 2), (1, 4, 1))])
def test_accuracy_is_refused_where_it_would_be_wrong(toy, outputs, targets):
    with pytest.raises(InputError, match="two or more classes"):
        scores_of(torch.ones(outputs), torch.ones(targets).long(), toy, loss=lambda x, _: x.sum())


def test_a_shortened_run_fits_its_schedule_to_its_steps(toy):
    rates = []
    train(
        replace(toy, max_steps=8),
        ADAM,
        after_step=lambda run: rates.append(run.optimizer.param_groups[0]["lr"]),
    )
    assert rates == pytest.approx([0.03 * (1 - step / 8) for step in range(1, 9)])
