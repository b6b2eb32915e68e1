"""The runs on which a model is traced and checked: the user's examples, and variations of them.

An example shows one path through a model. With one token a recurrence never reads its own output,
and without padding attention takes a shortcut. So each example is also varied, in a few ways that
lead to such paths. A variation that the model refuses is dropped.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wolfling.model.copies import loose_tensors, working_copy
from wolfling.model.examples import Example, call, mapped, probing, tensors_in
from wolfling.model.operations import Operation, watching
from wolfling.model.state import keeping_state

Use = Example | Callable[[Any], Any]
"""An input, or a function that takes the model and uses it in some way."""


class Probe(NamedTuple):
    """One run of a model.

    Attributes:
        caller: Runs the model on the example, and returns the outputs.
        is_variation: Whether the example is not one that the user gave.
        condition: Words that tell the user how it differs from theirs, if they need to know.
    """

    example: Any
    caller: Callable[[nn.Module, Any], Any] = call
    training: bool = False
    is_variation: bool = False
    condition: str = ""

    def run(self, model: nn.Module, observe: Callable[[Operation], None]) -> list[Tensor]:
        """Return the outputs, and report each operation. The model's state stays as it was."""
        with (
            keeping_state(model),
            probing(model, self.training),
            warnings.catch_warnings(action="ignore"),
            watching(observe),
        ):
            outputs = self.caller(model, self.example)
            return [*map(torch.clone, tensors_in(outputs)), *_other_numbers_in(outputs)]

    def is_accepted_by(self, model: nn.Module) -> bool:
        try:
            self.run(model, lambda operation: None)
        except Exception:  # A model may refuse an input in any way.
            return False
        return True


def probes_for(model: nn.Module, uses: Sequence[Use]) -> list[Probe]:
    """Return a probe for each use, followed by its variations that the model accepts."""
    model = working_copy(model)
    probes = []
    for use in uses:
        given = Probe(use, _apply if callable(use) else call)
        remembers = _try_out(model, given)
        others = [given._replace(training=True)]  # That may need more than the example.
        if remembers:
            others.append(given._replace(caller=_twice))
        if not callable(use):
            others += _variations(model, use)
        probes += [given, *(probe for probe in others if probe.is_accepted_by(model))]
    return probes


def _other_numbers_in(outputs: Any) -> Iterator[Tensor]:
    """Yield the arrays and Python numbers among a model's outputs, as tensors."""
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    if isinstance(outputs, list | tuple):
        if numbers := [part for part in outputs if isinstance(part, Real)]:
            yield torch.tensor(numbers, dtype=torch.float64)
        for part in outputs:
            yield from () if isinstance(part, Real) else _other_numbers_in(part)
    elif isinstance(outputs, np.ndarray | Real) and np.asarray(outputs).dtype.kind in "biuf":
        yield torch.tensor(np.array(outputs, np.float64))


def _apply(model: nn.Module, function: Callable[[nn.Module], Any]) -> Any:
    return function(model)


def _twice(model: nn.Module, use: Use) -> list[Any]:
    return [use(model) if callable(use) else call(model, use) for _ in range(2)]


def _try_out(model: nn.Module, probe: Probe) -> bool:
    """Run a user's example. Tell whether it leaves new tensors on the model, for the next call."""

    def memory() -> list[tuple[str, torch.Size]]:
        return [(name, tensor.shape) for name, tensor in loose_tensors(model)]

    before = memory()
    with keeping_state(model), probing(model):
        try:
            probe.caller(model, probe.example)
        except Exception as error:
            error.add_note(
                "The model failed on an example. Each is a tensor, a tuple of arguments, a dict of "
                "keyword arguments or a function of the model. Give several one after another, "
                "not in a list."
            )
            raise
        return memory() != before


def _variations(model: nn.Module, example: Example) -> Iterator[Probe]:
    richer = _enriched(model, example)
    if richer is not example:
        yield Probe(richer, is_variation=True)

    parameters = _parameters(model)
    if isinstance(richer, Mapping):
        named = dict(richer)
    else:
        named = dict(zip(parameters, richer if type(richer) is tuple else [richer], strict=False))
    for name, parameter in parameters.items():
        for value in () if name in named else _neighbours(parameter.default):
            yield Probe(named | {name: value}, is_variation=True, condition=f" if {name}={value}")

    # Hugging Face's models take other paths for a padded batch, and when they generate.
    tokens = named.get("input_ids", named.get("inputs_embeds"))
    if "attention_mask" in parameters and isinstance(tokens, Tensor) and tokens.ndim > 1:
        mask = torch.ones(tokens.shape[:2], dtype=torch.long)
        mask[0, -1] = 0
        yield Probe(named | {"attention_mask": mask}, is_variation=True)
    if hasattr(model, "generate"):
        yield Probe(named, _one_more_token, is_variation=True)


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return those of `forward`, looking through a wrapper such as `DataParallel`."""
    parameters = inspect.signature(model.forward).parameters
    is_wrapper = all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
    children = list(model.children())
    return _parameters(children[0]) if is_wrapper and len(children) == 1 else parameters


def _neighbours(default: Any) -> list[int]:
    """Return the other value of a switch, or the values next to a count of steps or layers."""
    if isinstance(default, bool):
        return [not default]
    return [n for n in (default - 1, default + 1) if n] if isinstance(default, int) else []


def _enriched(model: nn.Module, example: Example) -> Example:
    """Double each axis of size 1 and add noise to each blank tensor, where the model allows."""
    for axis in range(max((tensor.ndim for tensor in tensors_in(example)), default=0)):
        example = _doubled(model, example, axis, _with_size_one(example, axis))
        for tensor in _with_size_one(example, axis):  # Those that cannot grow together may alone.
            example = _doubled(model, example, axis, [tensor])
    generator = torch.Generator().manual_seed(0)
    noisy = {
        tensor: tensor + torch.rand(tensor.shape, generator=generator).to(tensor)
        for tensor in tensors_in(example)
        if tensor.is_floating_point() and not tensor.any()
    }
    return _substituted(model, example, noisy)


def _with_size_one(example: Example, axis: int) -> list[Tensor]:
    return [tensor for tensor in tensors_in(example) if tensor.shape[axis : axis + 1] == (1,)]


def _doubled(model: nn.Module, example: Example, axis: int, tensors: list[Tensor]) -> Example:
    return _substituted(model, example, {x: torch.cat([x, x], axis) for x in tensors})


def _substituted(model: nn.Module, example: Example, new: Mapping[Tensor, Tensor]) -> Example:
    """Return the example with these tensors in place of its own, unless the model refuses that."""
    changed = mapped(example, lambda tensor: new.get(tensor, tensor))
    return changed if new and Probe(changed).is_accepted_by(model) else example


def _one_more_token(model: nn.Module, example: Mapping[str, Any]) -> Any:
    """Run a Hugging Face model, and go on from its cache."""
    outputs = call(model, {**example, "use_cache": True})
    [key] = (key for key, value in outputs.items() if type(value).__name__.endswith("Cache"))
    if "decoder_input_ids" in example:
        step = {**example, "decoder_input_ids": example["decoder_input_ids"][:, -1:]}
    else:
        step = {"input_ids": example["input_ids"][:, -1:]}
    return call(model, {**step, key: outputs[key], "use_cache": True})
