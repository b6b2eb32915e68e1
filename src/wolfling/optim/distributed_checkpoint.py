"""What `torch.distributed.checkpoint` needs of an optimizer's groups.

It saves and loads by way of `state_dict`: to load, it fills in what the live optimizer returns,
and fails if the file lacks any of those keys. So the options that are not in use must not be
there. But with `flatten_optimizer_state_dict=True`, it also looks up every key of the live groups.
An empty dictionary satisfies both: it has a key, and no leaf to save or to load.
"""

from collections.abc import Collection, Mapping
from typing import Any

from wolfling._compat import optimizers as private
from wolfling.optim.options import Group


def is_caller() -> bool:
    return private.is_called_by("torch.distributed.checkpoint")


def with_placeholders(group: Group, keys: Collection[str]) -> Group:
    """Return a group in which these keys have nothing to save."""
    return {key: {} if key in keys else value for key, value in group.items()}


def without_placeholders(group: Mapping[str, Any], keys: Collection[str]) -> Group:
    """Undo `with_placeholders`, for any of these keys that it was given."""
    empty = [key for key in keys if isinstance(group.get(key), dict) and not group[key]]
    return {key: value for key, value in group.items() if key not in empty}
