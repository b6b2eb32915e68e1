"""Finds the model behind an optimizer's parameters. It tells their names and their layers."""

import gc
import inspect
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from wolfling._compat.modules import own_members
from wolfling.optim.model_groups import ModelGroup


def given_model(params: object) -> nn.Module | None:
    """Return the model that a constructor is given: itself, its `parameters()` or its groups."""
    if isinstance(params, list | tuple):
        return next((group.model for group in params if isinstance(group, ModelGroup)), None)
    if inspect.isgenerator(params):
        params = inspect.getgeneratorlocals(params).get("self")
    return params if isinstance(params, nn.Module) else None


def models_of(params: Iterable[Tensor], given: nn.Module | None) -> list[nn.Module]:
    """Return the given model, and another for any matrices of the parameters that it lacks."""
    known = set() if given is None else set(given.parameters())
    strays = [p for p in params if p not in known and (is_lazy(p) or p.ndim > 1)]
    found = search_for_model(strays) if strays else None
    return [model for model in (given, found) if model is not None]


def search_for_model(params: Iterable[Tensor]) -> nn.Module | None:
    """Return a module that holds those of the parameters that belong to any, or else None.

    A parameter has no link to its layer, so this goes through all of the process's objects, which
    takes up to a tenth of a second. It is the last resort, for an optimizer that was given lists
    and must still tell a norm's gain from a matrix.
    """
    wanted = dict.fromkeys(params)
    holders = defaultdict(list)
    for module in [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]:
        for member in own_members(module):
            holders[id(member)].append(module)

    found: dict[int, nn.Module] = {}
    pending: list[object] = list(wanted)
    while pending:
        new = {
            id(module): module for module in holders[id(pending.pop())] if id(module) not in found
        }
        found |= new
        pending += new.values()

    roots = [module for key, module in found.items() if not holders[key]]
    complete = (root for root in roots if wanted.keys() <= set(root.parameters()))
    return next(complete, nn.ModuleList(roots) if roots else None)
