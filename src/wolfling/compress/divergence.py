"""How far a compressed model's outputs are from the original's.

Nothing tells logits from embeddings or from a regression's values. So the default measure is a sum
of two: the KL divergence, which leads where the outputs are logits, and the relative squared error,
which is right for any output and also sees what a softmax ignores.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wolfling.model.examples import Example, tensors_in

TEMPERATURE = 2.0
_SQUARES = 0.3
"""The weight of the relative squared error, beside the KL divergence."""

_BY_PRODUCTS = ("loss", "hidden_states", "attentions", "router_logits", "past_key_values")


def predictions(output: Any) -> list[Tensor]:
    """Return the real tensors that a model predicts, without a Hugging Face model's by-products."""
    if isinstance(output, Mapping):
        kept = [part for key, part in output.items() if not str(key).endswith(_BY_PRODUCTS)]
        output = kept or output
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.ndim]


def as_rows(prediction: Tensor, example: Example, like: Tensor | None = None) -> Tensor:
    """Return a row of classes for each example, token or pixel that is not padding.

    The classes are the last dimension, but the second in an image, and in a sequence that was
    transposed for `cross_entropy`. That shows in the strides, of `like` if it is given.
    """
    strides = (prediction if like is None else like).stride()
    rows = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
    if rows.ndim == 1:
        return rows[:, None]
    if rows.ndim > 3 or (rows.ndim == 3 and strides[1] == 1 < strides[2]):
        rows = rows.movedim(1, -1)
    mask = _attention_mask(example)
    if mask is not None and mask.shape == rows.shape[:-1]:
        return rows[mask.to(rows.device) != 0]
    return rows.flatten(0, -2)


def kl_divergence(found: Tensor, expected: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """Return the mean over rows of logits, times the temperature's square (Hinton et al. 2015).

    A single logit is that of one class against another.
    """
    if expected.shape[1] == 1:
        found, expected = (torch.cat([x, torch.zeros_like(x)], 1) for x in (found, expected))
    log_found, log_expected = ((x / temperature).log_softmax(1) for x in (found, expected))
    chances = log_expected.exp()
    terms = chances * (log_expected - log_found).where(chances != 0, 0)
    return temperature**2 * terms.sum() / max(1, len(terms))


def squared_error(found: Tensor, expected: Tensor) -> Tensor:
    """Return the mean over the entries. Logits that are masked with −∞ count as equal."""
    errors = (found - expected).where(~expected.isinf(), 0)
    return errors.square().sum() / max(1, errors.numel())


def divergence(found: Tensor, expected: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """Return the default measure between two sets of rows."""
    relative = squared_error(found, expected) / _spread(expected)
    return kl_divergence(found, expected, temperature) + _SQUARES * relative


def paired_rows(
    found: Sequence[Tensor], expected: Sequence[Tensor], example: Example
) -> list[tuple[Tensor, Tensor]]:
    """Return the rows of two models' predictions, output by output."""
    shapes = [[tuple(x.shape) for x in predicted] for predicted in (found, expected)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The student gives outputs of the shapes {shapes[0]}, and the teacher {shapes[1]}. "
            "Pass loss=, a function of the student's outputs and the teacher's."
        )
    pairs = zip(found, expected, strict=True)
    return [
        (as_rows(ours, example), as_rows(theirs.to(ours.device), example, like=ours))
        for ours, theirs in pairs
    ]


def random_direction(rows: Tensor) -> Tensor:
    """Draw a vector whose covariance is the Hessian of `divergence` where the rows are equal.

    The square of its product with a small change of the rows then estimates twice their divergence.
    """
    chances = (rows / TEMPERATURE).softmax(1)
    direction = torch.randn_like(rows).mul_(chances.sqrt())
    direction -= chances * direction.sum(1, keepdim=True)
    scale = (2 * _SQUARES / rows.shape[1] / _spread(rows)).sqrt()
    return direction.addcmul_(torch.randn_like(rows), scale) / len(rows) ** 0.5


def _spread(rows: Tensor) -> Tensor:
    """Return the variance of the finite entries. If they are much alike, their size stands in."""
    variance, mean = torch.var_mean(rows.nan_to_num(0, 0, 0), correction=0)
    spread = variance + 1e-2 * mean.square()
    return spread.where(spread > 0, 1)


def _attention_mask(example: Example) -> Tensor | None:
    """Return the mask over the tokens for which a Hugging Face model gives outputs."""
    if not isinstance(example, Mapping):
        return None
    is_decoded = "decoder_input_ids" in example or "decoder_attention_mask" in example
    mask = example.get("decoder_attention_mask" if is_decoded else "attention_mask")
    return mask if isinstance(mask, Tensor) else None
