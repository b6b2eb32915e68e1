"""Hugging Face's `save_pretrained`, on a model that its `config` no longer describes."""

from collections.abc import Container
from functools import partial
from typing import Any, NoReturn

from torch import nn


def refuse_save_pretrained(model: nn.Module, changed: Container[nn.Module], reason: str) -> None:
    """Make `save_pretrained` raise an error in each part of the model that holds a changed layer.

    `from_pretrained` builds the layers from the config, so it could not load what would be saved.

    Args:
        reason: What has changed, and how to save the model instead.
    """
    message = (
        f"from_pretrained could not load this model. {reason} Under Trainer, pass "
        'save_strategy="no", and save the model that way after training.'
    )
    for part in model.modules():
        can_save = hasattr(type(part), "save_pretrained")
        if can_save and any(layer in changed for layer in part.modules()):
            vars(part)["save_pretrained"] = partial(_refuse, message)


def _refuse(message: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(message)
