"""Which weights gain from being split in two: those that only a plain layer's own call uses."""

from typing import Any

from torch import Tensor, nn

from wolfling.compress.guessing import guess_example
from wolfling.compress.layers import kind_of
from wolfling.model.copies import working_copy
from wolfling.model.examples import call, probing, tensors_in
from wolfling.model.operations import Operation, unfused, watching


def splittable(model: nn.Module) -> set[Tensor]:
    """Return the weights of which every holder can become two layers.

    A weight that other code reads would be multiplied out in each call, and exported at full size.
    """
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    held: dict[Tensor, bool] = dict.fromkeys(map(model.get_parameter, _borrowed(model)), False)
    for layer in model.modules():
        can_split = layer not in uncalled and kind_of(layer) is not None
        for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False):
            held[weight] = held.get(weight, True) and can_split and name == "weight"
    return {weight for weight, can_split in held.items() if can_split}


def _borrowed(model: nn.Module) -> set[str]:
    """Name the parameters that are used outside their layers, if an input can be inferred."""
    if (example := guess_example(model)) is None:
        return set()
    model = working_copy(model)
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    running: list[set[Tensor]] = [set()]  # The own parameters of each layer that is in a call.
    borrowed = set()

    def enter(layer: nn.Module, _: Any) -> None:
        running.append(set(layer.parameters(recurse=False)))

    def leave(*_: Any) -> None:
        running.pop()

    def observe(op: Operation) -> None:
        for tensor in tensors_in(op.args):
            if tensor in names and tensor not in running[-1]:
                borrowed.add(names[tensor])

    for layer in model.modules():
        layer.register_forward_pre_hook(enter, prepend=True)
        layer.register_forward_hook(leave)
    with probing(model), unfused(), watching(observe):
        call(model, example)
    return borrowed
