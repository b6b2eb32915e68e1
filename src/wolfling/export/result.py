"""What `export` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wolfling.export.runtime import Model


@dataclass(frozen=True)
class Exported:
    """An export and how it fared. Call it like the `Model` of its package.

    Attributes:
        folder: Where it is.
        about: The contents of its `model.json`, such as its `"inputs"` and `"outputs"`.
        model: The model, loaded in this process. Its `threads` may be changed.
        error: The largest difference from torch, as a share of that output's largest magnitude.
        bytes: The size of the folder.
        latency: The seconds of a call on the example, on one thread of this machine.
    """

    folder: Path
    about: dict[str, Any] = field(repr=False)
    model: Model = field(repr=False)
    error: float
    bytes: int
    latency: float

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __str__(self) -> str:
        inputs = (f"\n  {summary(tensor)}" for tensor in self.about["inputs"])
        text = (
            f"{self.folder}, for {self.about['target']}: {self.bytes / 1e6:.2f} MB, an error of "
            f"{self.error:.1e}, and {self.latency * 1e3:.3g} ms on the example here. It takes"
        )
        return "".join([text, *inputs]).encode("ascii", "backslashreplace").decode()


def summary(tensor: dict[str, Any]) -> str:
    """Describe an input or an output of `model.json` in one line."""
    return f"{tensor['name']}: {tensor['dtype']} ({', '.join(map(str, tensor['shape']))})"
