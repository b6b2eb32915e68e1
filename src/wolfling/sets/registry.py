"""Sets as text, so that a checkpoint holds them without pickle."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import TypeVar

from wolfling.sets.base import ConvexSet

SetType = TypeVar("SetType", bound=type[ConvexSet])
_registered: dict[str, type[ConvexSet]] = {}


def register_set(name: str) -> Callable[[SetType], SetType]:
    """Decorate a set's class with the name that checkpoints know it by.

    Its settings must be dataclass fields that JSON can hold. A program that loads the checkpoint
    must register the class first.

    Args:
        name: Any text that no other set has.

    Examples:
        >>> @wf.register_set("MyBall")
        ... class MyBall(wf.L2Ball):
        ...     pass
        >>> optimizer = wf.SGD(nn.Linear(2, 1).parameters(), constraint=MyBall(radius=1))
    """

    def register(cls: SetType) -> SetType:
        taken = _registered.get(name, cls)
        if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {name!r} already belongs to {taken.__qualname__}")
        _registered[name] = cls
        return cls

    return register


def to_text(constraint: ConvexSet) -> str:
    for name, cls in _registered.items():
        if type(constraint) is cls:
            return json.dumps({"set": name, **asdict(constraint)})
    raise ValueError(
        f"{type(constraint).__name__} is not registered: decorate the class with "
        "@wolfling.register_set(name)"
    )


def from_text(text: str) -> ConvexSet:
    fields = json.loads(text)
    name = fields.pop("set", None)
    if name not in _registered:
        raise ValueError(f"no set is registered as {name!r}: define it before loading")
    try:
        return _registered[name](**fields)
    except TypeError as error:
        raise ValueError(f"{text} does not describe a {name}: {error}") from None
