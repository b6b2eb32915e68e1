"""Check that a changed copy of a model gives the original's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wolfling.model.examples import Example, call, probing, tensors_in
from wolfling.model.state import keeping_state

OTHER_OUTPUTS = "gives other outputs"


def outputs_of(model: nn.Module, example: Example) -> list[Tensor]:
    """Return the tensors that a model gives in evaluation mode. Its state stays as it was."""
    with keeping_state(model), probing(model):
        return [tensor.clone() for tensor in tensors_in(call(model, example))]


def difference(expected: Sequence[Tensor], found: Sequence[Tensor], tolerance: float) -> str | None:
    """Say how outputs differ, in words that follow "the model", or return None if they agree."""
    if [x.shape for x in expected] != [x.shape for x in found]:
        return "gives outputs of other shapes"
    if [x.dtype for x in expected] != [x.dtype for x in found]:
        return "gives outputs of other types"
    if not all(_is_close(*pair, tolerance) for pair in zip(expected, found, strict=True)):
        return OTHER_OUTPUTS
    return None


def tolerance_for(model: nn.Module) -> float:
    """Allow for sums in another order: half the digits. A GPU may round float32 to TF32."""
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    types = {weight.dtype for weight in weights} | {torch.float32}
    if not all(weight.is_cpu for weight in model.parameters()):
        types.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in types) ** 0.5


def _is_close(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    """Compare each entry, to within the tolerance of its own size plus that of a typical one."""
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(expected, found)
    sizes = expected.abs().double().nan_to_num(0, 0, 0)
    # Masked logits all hold one huge number, which must not set the scale for the others.
    typical = sizes.where(sizes < sizes.max(), 0).mean()
    return torch.allclose(found, expected, tolerance, tolerance * float(typical), equal_nan=True)
