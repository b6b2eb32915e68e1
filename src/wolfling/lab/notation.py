"""The notation that names optimizers and their options on the command line."""

import ast
from typing import Any

import torch
from torch.optim import Optimizer

import wolfling
from wolfling.lab.contenders import Contender
from wolfling.lab.errors import InputError

MAX_TEXT = 10_000


def parse_contenders(text: str) -> list[Contender]:
    """Read a list such as `"FWAdaBound, Adam(lr=[1e-3, 1e-2], constraint=Box(radius=1))"`.

    The text is parsed and never evaluated: only literals, torch's dtypes, wolfling's classes
    (in any case) and `torch.optim`'s are understood.
    """
    if len(text) > MAX_TEXT:
        raise InputError(f"The list of optimizers is over the limit of {MAX_TEXT:,} characters.")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise InputError(
            f"Cannot read the optimizers {text!r}: {error.msg}. "
            'Write them like "FWAdaBound, Adam(lr=[1e-3, 1e-2])".'
        ) from error
    return [_contender(node) for node in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]


def _contender(node: ast.expr) -> Contender:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    optimizer = _resolve(call.func, optimizer=True)
    if call.args:
        raise InputError(f"Name each option in {ast.unparse(call)}, as in lr=0.01.")
    name = ast.unparse(call.func) if isinstance(call.func, ast.Attribute) else optimizer.__name__
    fixed = [ast.unparse(kw) for kw in call.keywords if not isinstance(kw.value, ast.List)]
    return Contender(f"{name}({', '.join(fixed)})" if fixed else name, optimizer, _options(call))


def _options(call: ast.Call) -> dict[str, Any]:
    return {str(keyword.arg): _value(keyword.value) for keyword in call.keywords}


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.List):
        return [_value(item) for item in node.elts]
    try:
        if isinstance(node, ast.Attribute | ast.Name):
            return _resolve(node, optimizer=False)
        if isinstance(node, ast.Call):
            return _resolve(node.func, optimizer=False)(*map(_value, node.args), **_options(node))
        return ast.literal_eval(node)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        cause = error if isinstance(node, ast.Call) else "it is not a plain value"
        raise InputError(f"Cannot use {ast.unparse(node)}: {cause}") from error


def _resolve(node: ast.expr, *, optimizer: bool) -> Any:
    """Look a name up among the optimizers, or among the things that their options take."""
    ours = {
        name: value
        for name, value in vars(wolfling).items()
        if isinstance(value, type) and issubclass(value, Optimizer) == optimizer
        if name != "Optimizer"
    }
    others: dict[str, Any]
    if optimizer:
        classes = vars(torch.optim).items()
        others = {f"torch.optim.{name}": v for name, v in classes if isinstance(v, type)}
    else:
        others = {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}
    text = ast.unparse(node)
    for name, value in (ours | others).items():
        if name.casefold() == text.removeprefix("wf.").casefold():
            return value
    rest = "torch.optim.NAME" if optimizer else "a dtype such as torch.int8, or a quoted string"
    raise InputError(f"Unknown name {text!r}. Choose from {', '.join(sorted(ours))}, or {rest}.")
