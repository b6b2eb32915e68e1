"""Train a compressed model to give the outputs of the one that it came from."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from wolfling._compat import cpu_has_bfloat16
from wolfling.compress import batches
from wolfling.compress import divergence as measures
from wolfling.compress.teacher import Teacher
from wolfling.model.copies import Model
from wolfling.model.examples import Example, call, examples_in, in_modes, mapped
from wolfling.model.matrices import matrices
from wolfling.model.randomness import seeded
from wolfling.model.state import keeping_state
from wolfling.model.tensors import check_model
from wolfling.optim.classic import AdamW
from wolfling.ranges import POSITIVE, check_choice

Loss = Literal["both", "kl", "mse"] | Callable[[Any, Any], Tensor]

_WARMUP = 0.05
_CHECKS = 8
"""The batches on which the student is measured, before and after."""

_KEPT_BYTES, _KEPT_BATCHES = 2**30, 200_000
"""The most that is kept of data without a length."""

_BFLOAT16_WEIGHTS = 250_000
"""In a smaller model, the casts take more time than the faster products save."""


def distill(
    student: Model,
    teacher: nn.Module,
    data: Iterable[Any],
    *,
    epochs: int = 4,
    steps: int | None = None,
    lr: float = 6e-4,
    loss: Loss = "both",
    temperature: float = measures.TEMPERATURE,
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Train the student on the teacher's outputs, in place, and return it. No labels are needed.

    The student's zeros stay zero, and its frozen parameters stay frozen. It may be pruned, shrunk,
    factorized, or any other model with outputs of the same shapes. Both models run as at inference,
    without dropout and with their running statistics. Adam's rate rises for 5% of the steps and
    then falls to zero. A large model runs under bfloat16 autocast where the hardware has it.

    The student never ends further from the teacher than it began, as measured on a few batches:
    if it would, it gets its weights back. That also holds after an interrupt or an error.

    Args:
        student: The model to train.
        teacher: The model to imitate. It is left as it is. It sees each example once, as long as
            its outputs fit in 1 GiB.
        data: Batches of inputs. A batch is the input, a sequence that starts with it, or a dict of
            keyword arguments. A list is shuffled for each epoch, and an iterator is kept as one.
        epochs: Passes over the data.
        steps: The number of batches to train on, in place of `epochs`. A stream that does not fit
            in memory needs it.
        lr: The highest learning rate.
        loss: `"kl"` for the KL divergence between logits, `"mse"` for the squared error, or a
            function of the student's outputs and the teacher's. `"both"` adds the squared error,
            relative to the outputs' variance, to the KL divergence, which suits any output.
        temperature: Divides the logits in the KL divergence.
        seed: Decides the order of the batches.
        progress: Whether to show a bar. By default it shows in a terminal or a notebook.

    Warns:
        UserWarning: Training did harm, and was undone.

    Examples:
        >>> teacher = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> data = torch.randn(256, 40).split(32)
        >>> student = wf.distill(wf.prune(teacher, 0.75, data=data), teacher, data, epochs=2)
        >>> int(student[0].weight.count_nonzero())
        640
    """
    weights = _trainable(student, teacher)
    POSITIVE.check("lr", lr)
    POSITIVE.check("temperature", temperature)
    length = epochs if steps is None else steps
    if not isinstance(length, int) or length < 1:
        raise ValueError(f"epochs and steps must be integers of at least 1, not {length!r}.")
    if not callable(loss):
        check_choice("loss", loss, ("both", "kl", "mse"))

    with (
        seeded(seed, student),
        torch.inference_mode(False),
        in_modes(student, _needs_training_mode),
    ):
        if steps is None:
            data = data if isinstance(data, Sized) and _has_length(data) else _kept(data)
            steps = epochs * len(data)
        stream = _repeated(data)
        checks = list(islice(stream, min(steps, _CHECKS)))
        if not checks:
            raise ValueError("data holds no batches. If it is an iterator, it may be used up.")
        lesson = _Lesson(student, Teacher(teacher, checks[0], callable(loss)), loss, temperature)
        examples = islice(chain(checks, stream), steps)
        hidden = None if progress is None else not progress
        with (
            _undoing_harm(lesson, weights, checks),
            tqdm(examples, "Distilling", steps, leave=False, disable=hidden) as bar,
        ):
            _train(lesson, weights, bar, steps, lr, lesson.suits_bfloat16(checks[0]))
    return student


class _Lesson:
    """The student's loss on a batch."""

    def __init__(self, student: nn.Module, teacher: Teacher, loss: Loss, temperature: float):
        self.student, self._teacher = student, teacher
        self._loss, self._temperature = loss, temperature
        self._device = next(student.parameters()).device

    def loss(self, example: Example, in_bfloat16: bool = False) -> Tensor:
        expected = self._teacher(example)
        with self._autocast(in_bfloat16):
            found = call(self.student, example)
            if callable(self._loss):
                return self._loss(found, expected)
        pairs = measures.paired_rows(measures.predictions(found), expected, example)
        if not pairs:
            raise ValueError(
                "The models give no floating-point tensor with a row for each example. Pass "
                "loss=, a function of the student's outputs and the teacher's."
            )
        return torch.stack([self._measure(*pair) for pair in pairs]).sum()

    def mean_loss(self, examples: Sequence[Example], in_bfloat16: bool = False) -> float:
        total = 0.0
        for example in examples:
            with torch.no_grad(), keeping_state(self.student):
                total += float(self.loss(example, in_bfloat16))
        return total / len(examples)

    def suits_bfloat16(self, example: Example) -> bool:
        """Tell whether autocast is faster, and its rounding small beside what is to be learned."""
        weights = list(self.student.parameters())
        if self._device.type == "cuda":
            is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            is_fast = self._device.type == "cpu" and cpu_has_bfloat16()
        is_large = sum(w.numel() for w in weights if w.dtype == torch.float32) > _BFLOAT16_WEIGHTS
        if is_fast and is_large:
            exact = self.mean_loss([example])
            with suppress(RuntimeError, TypeError):  # Not every model runs under autocast.
                return abs(self.mean_loss([example], True) - exact) < 0.05 * abs(exact)
        return False

    def _autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, torch.bfloat16, enabled, cache_enabled=False)

    def _measure(self, found: Tensor, expected: Tensor) -> Tensor:
        if self._loss == "mse":
            return measures.squared_error(found, expected)
        measure = measures.kl_divergence if self._loss == "kl" else measures.divergence
        return measure(found, expected, self._temperature)


def _train(
    lesson: _Lesson, weights: list[Tensor], bar: tqdm, steps: int, lr: float, in_bfloat16: bool
) -> None:
    """A weight without a gradient never moves under Adam, so the zeros are safe at every moment.

    A matrix that is all zeros has yet to be trained, as in a new LoRA, and stays free.
    """
    known = matrices(lesson.student)
    masks = {w: w != 0 for w in weights if w in known and w.any() and not w.all()}
    optimizer = AdamW(weights, lr, betas=(0.9, 0.98), eps=1e-12, weight_decay=0)
    warmup = max(1, round(_WARMUP * steps))
    for step, example in enumerate(bar):
        factor = min((step + 1) / warmup, (steps - step) / max(1, steps - warmup))
        optimizer.param_groups[0]["lr"] = lr * factor
        with keeping_state(lesson.student), torch.enable_grad():
            loss = lesson.loss(example, in_bfloat16)
            if not loss.isfinite():
                raise ValueError(
                    f"The loss is {loss.item()} at step {step + 1}. Look for NaN or infinite "
                    "values in data, or lower lr."
                )
            if loss.requires_grad:
                loss.backward(inputs=weights)
        for weight in weights:
            if weight.grad is not None:
                dense = weight.grad.to_dense()  # An embedding's may be sparse.
                weight.grad = dense.mul_(masks[weight]) if weight in masks else dense
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=loss.item(), refresh=False)


@contextmanager
def _undoing_harm(lesson: _Lesson, weights: list[Tensor], checks: list[Example]) -> Iterator[None]:
    """Put the weights back if the block raises the loss. Their gradients are put back anyway."""
    before = lesson.mean_loss(checks)
    saved = [(weight, weight.detach().clone(), weight.grad) for weight in weights]
    for weight in weights:
        weight.grad = None
    is_better = False
    try:
        yield
    finally:
        try:
            is_better = lesson.mean_loss(checks) <= before
        finally:
            for weight, values, gradient in saved:
                weight.grad = gradient
                if not is_better:
                    weight.detach().copy_(values)
    if not is_better:
        warnings.warn(
            "Training took the student further from the teacher, so it has its weights back. "
            "Lower lr, unless the student is near enough already.",
            stacklevel=4,
        )


def _needs_training_mode(layer: nn.Module) -> bool:
    """cuDNN gives a recurrent layer gradients only in training mode."""
    return isinstance(layer, nn.RNNBase) and next(layer.parameters()).is_cuda


def _trainable(student: nn.Module, teacher: nn.Module) -> list[Tensor]:
    check_model(student)
    check_model(teacher)
    named = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
    if not named:
        raise ValueError("The student has nothing to train. Call student.requires_grad_() first.")
    teachers = set(teacher.parameters())
    if shared := next((name for name, weight in named.items() if weight in teachers), None):
        raise ValueError(
            f"The student shares {shared} with the teacher, which training would change. "
            "Freeze it, or train a copy.deepcopy of the student."
        )
    return list(named.values())


def _has_length(data: Sized) -> bool:
    try:
        return len(data) >= 0
    except TypeError:  # A DataLoader over an IterableDataset.
        return False


def _kept(data: Iterable[Any]) -> list[tuple[Example]]:
    """Read all the data. A generator may reuse its tensors, so they are copied."""
    kept, size = [], 0
    for example in examples_in(data):
        kept.append((mapped(example, lambda tensor: tensor.detach().clone()),))
        size += sum(tensor.nbytes for tensor in batches.parts(example))
        if size > _KEPT_BYTES or len(kept) > _KEPT_BATCHES:
            raise ValueError(
                "data has no length and is too large to keep. Pass steps=, the number of batches "
                "to train on."
            )
    return kept


def _repeated(data: Iterable[Any]) -> Iterator[Example]:
    """Yield epoch after epoch, until one is empty."""
    while True:
        epoch, is_empty = data, True
        if isinstance(data, Sequence) and not isinstance(data, str):
            epoch = map(data.__getitem__, torch.randperm(len(data)).tolist())
        for example in examples_in(epoch):
            is_empty = False
            yield mapped(example, lambda tensor: tensor.detach().clone())
        if is_empty:
            return
