"""A model that wolfling has exported. It needs only NumPy.

    model = Model(threads=1)
    outputs = model(*inputs)

`model.json` describes the inputs and outputs. This file is the same in every export.
"""

import contextlib
import ctypes
import json
import mmap
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_DTYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_CODES = {np.dtype(name): code for code, name in enumerate(_DTYPES, 1)}
_MAX_RANK = 8
_TENSOR = 3 + _MAX_RANK  # The words of the header's struct: data, dtype, rank and shape.

_POINTER, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
SIGNATURES = {
    "open": (_INT, _POINTER, _POINTER, _SIZE),
    "plan": (_INT, _POINTER, _INT, _POINTER, _POINTER),
    "run": (_INT, _POINTER, _POINTER, _INT, _POINTER, _POINTER, _SIZE),
    "error": (ctypes.c_char_p, _INT),
}


class Model:
    """Call it with arrays, by position or by name. Any number of threads may call it at once.

    Args:
        threads: The most threads that one call may use. The results do not depend on it.
        folder: The export, if it is not the folder of this file.
        library: Its functions by name, if they are not to be loaded from there.

    Raises:
        RuntimeError: The weights are not the library's, or the processor lacks its instructions.
    """

    def __init__(self, threads: int = 1, *, folder: Any = None, library: Any = None) -> None:
        if not isinstance(threads, int | np.integer) or not 1 <= threads < 2**31:
            raise ValueError(f"threads must be a positive integer, not {threads!r}.")
        self.threads = int(threads)
        folder = Path(__file__).parent if folder is None else Path(folder)
        self._about = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        self._library = library or _load(folder, self._about)
        self._open, self._plan, self._run, self._error = map(self._function, SIGNATURES)
        self._weights = _mapped(folder / "weights.bin")
        self._model = (ctypes.c_uint64 * 2)()
        if status := self._open(self._model, self._weights.ctypes.data, len(self._weights)):
            raise RuntimeError(f"{folder} cannot be opened. {self._error(status).decode()}")
        trees = self._about["arguments"].items()
        self._fixed = {k: t["value"] for k, t in trees if isinstance(t, dict) and "value" in t}
        self._workspaces: list[np.ndarray] = []
        self._lock = threading.Lock() if self._about["state"] else contextlib.nullcontext()
        self.reset()

    def _function(self, name: str) -> Any:
        function = self._library[f"{self._about['name']}_{name}"]
        function.restype, *function.argtypes = SIGNATURES[name]
        return function

    def reset(self) -> None:
        """Forget earlier calls, if the model keeps a state in its buffers."""
        with self._lock:
            self._state = [
                np.ndarray(part["shape"], part["dtype"], self._weights, part["offset"])
                for part in self._about["state"]
            ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return an array, a tuple or a dict, as the model did.

        Raises:
            TypeError: An input is missing or unknown, or has the wrong dtype.
            ValueError: An input has the wrong shape, or holds an index outside its table.
        """
        inputs = self._inputs(args, kwargs)
        with self._lock:
            outputs = self._outputs([*inputs, *self._state])
            self._state = outputs[len(outputs) - len(self._state) :]
        return _built(self._about["returns"], outputs)

    def _inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[np.ndarray]:
        trees = self._about["arguments"]
        given = dict(zip(trees, args, strict=False)) | dict(kwargs)
        is_each_once = len(given) == len(args) + len(kwargs)
        given = self._fixed | given
        if given.keys() != trees.keys() or not is_each_once:
            raise TypeError(
                f"The model takes {', '.join(trees)}, each once, but was given {len(args)} "
                f"by position and {', '.join(kwargs) or 'none'} by name."
            )
        arrays = []
        leaves = (leaf for name, tree in trees.items() for leaf in _leaves(tree, given[name], name))
        for leaf, about in zip(leaves, self._about["inputs"], strict=False):
            arrays.append(array := np.asarray(leaf, order="C"))
            if array.dtype != about["dtype"]:
                raise TypeError(
                    f"The input '{about['name']}' must be {about['dtype']}, not {array.dtype}. "
                    f"Convert it with .astype('{about['dtype']}')."
                )
        return arrays

    def _outputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        words: list[int] = []
        for array in arrays:
            shape = (*array.shape, *[0] * _MAX_RANK)[:_MAX_RANK]
            words += (array.ctypes.data, _CODES[array.dtype], array.ndim, *shape)
        inputs = (ctypes.c_uint64 * len(words))(*words)
        outputs, size = (ctypes.c_uint64 * (_TENSOR * len(self._about["outputs"])))(), _SIZE()
        if status := self._plan(inputs, self.threads, outputs, ctypes.byref(size)):
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise ValueError(f"{self._error(status).decode()} The shapes given were {shapes}.")
        results = []
        for start in range(0, len(outputs), _TENSOR):
            code, rank, *sizes = outputs[start + 1 : start + _TENSOR]
            results.append(np.empty(sizes[:rank], _DTYPES[code - 1]))
            outputs[start] = results[-1].ctypes.data
        workspace = self._take_workspace(size.value)
        arguments = inputs, self.threads, outputs, workspace.ctypes.data, len(workspace)
        status = self._run(self._model, *arguments)
        self._workspaces.append(workspace)
        if status:
            raise ValueError(self._error(status).decode())
        return results

    def _take_workspace(self, size: int) -> np.ndarray:
        """Reuse one that no call is using, unless it is too small."""
        with contextlib.suppress(IndexError):
            if len(workspace := self._workspaces.pop()) >= size:
                return workspace
        return np.empty(size, np.uint8)


def _load(folder: Path, about: Mapping[str, Any]) -> ctypes.CDLL:
    if not (folder / about["library"]).exists():
        raise RuntimeError(f"{folder} has no library yet. In that folder, run: {about['link']}")
    # The loader remembers a library by its path, even once the file has been replaced. So spell
    # the path in a way that is particular to this file.
    inode = f"{(folder / about['library']).stat().st_ino:b}"
    detour = "".join("./" if bit == "0" else ".//" for bit in inode)
    try:
        return ctypes.CDLL(f"{folder.absolute()}/{detour}{about['library']}")
    except OSError as error:
        reason = str(error).replace(detour, "")
        raise RuntimeError(
            f"{folder} was exported for the target '{about['target']}', and cannot be loaded on "
            f"this machine ({reason})."
        ) from None


def _mapped(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


# A *tree* is the number of an array, {"tuple": trees}, {"dict": pairs} or {"value": a constant}.


def _leaves(tree: Any, value: Any, name: str) -> Iterator[Any]:
    if isinstance(tree, int):
        yield value
    elif "tuple" in tree:
        if not isinstance(value, tuple | list) or len(value) != len(tree["tuple"]):
            raise TypeError(f"The input '{name}' must be a tuple of {len(tree['tuple'])} parts.")
        for index, part in enumerate(tree["tuple"]):
            yield from _leaves(part, value[index], f"{name}[{index}]")
    elif "dict" in tree:
        keys = [key for key, _ in tree["dict"]]
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            raise TypeError(f"The input '{name}' must be a dict with the keys {keys}.")
        for key, part in tree["dict"]:
            yield from _leaves(part, value[key], f"{name}[{key!r}]")
    elif isinstance(value, np.ndarray) or value != tree["value"]:
        raise ValueError(f"The input '{name}' was fixed at {tree['value']!r} by the export.")


def _built(tree: Any, arrays: Sequence[np.ndarray]) -> Any:
    if isinstance(tree, int):
        return arrays[tree]
    if "tuple" in tree:
        return tuple(_built(part, arrays) for part in tree["tuple"])
    if "dict" in tree:
        return {key: _built(part, arrays) for key, part in tree["dict"]}
    return tree["value"]
