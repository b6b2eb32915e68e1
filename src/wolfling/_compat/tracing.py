"""What `export` needs of torch's tracer beyond `torch.export`."""

from collections.abc import Callable
from typing import Any

import torch


def formula_of(number: Any) -> Any:
    """Return a traced size, or another traced number, as sympy's formula."""
    return number.node.expr


def guards_of(fake: torch.Tensor) -> list[Any]:
    """Return what the trace that a tensor belongs to assumed of its sizes, as sympy's formulas."""
    environment = fake.fake_mode.shape_env  # type: ignore[attr-defined]
    return [environment.replace(guard.expr) for guard in environment.guards] if environment else []


def assume(condition: Any) -> None:
    """Tell the tracer of a condition on sizes."""
    torch._check(condition)


def further_decomposition(operation: Any) -> Callable[..., Any] | None:
    """Return a decomposition that `torch.export.default_decompositions` may leave out."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operation)
