"""Replace a layer where it stands, so that every reference to it follows."""

from torch import nn

_HOOKS = [name for name in vars(nn.Module()) if "hook" in name]


def replace(layer: nn.Module, new: nn.Module) -> None:
    """Turn the object `layer` into `new`, which must not be used afterwards.

    So a plain list or a second name that holds the layer gets the new one too. The layer keeps its
    hooks, and the plain attributes that model code may read, such as `in_features`.
    """
    for name, value in vars(layer).items():
        is_taken = hasattr(type(new), name) or hasattr(new, name)
        if not is_taken and not name.startswith("_"):
            setattr(new, name, value)
    new.train(layer.training)
    layer.__class__, new.__class__ = new.__class__, layer.__class__
    layer.__dict__, new.__dict__ = new.__dict__, layer.__dict__
    vars(layer).update({name: vars(new)[name] for name in _HOOKS})
