"""Private parts of `torch.nn.Module`."""

from typing import Any

from torch import nn


def own_members(module: nn.Module) -> list[Any]:
    """Return a module's own parameters and children, without running any code of its class.

    So it is safe on any module, even one that failed to be built.
    """
    tables = (vars(module).get(name) for name in ("_parameters", "_modules"))
    return [member for table in tables if isinstance(table, dict) for member in [*table.values()]]
