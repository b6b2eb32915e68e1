"""From a graph to the files of an export, and to a model that runs them in this process."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wolfling.export import folder as files
from wolfling.export.arrays import View
from wolfling.export.capture import Trace
from wolfling.export.code.interface import Library
from wolfling.export.code.memory import Memory
from wolfling.export.graph import Graph
from wolfling.export.runtime import SIGNATURES, Model
from wolfling.export.signature import Signature
from wolfling.export.sizes import is_fixed
from wolfling.export.targets import Machine
from wolfling.jit import compiler


class Build(NamedTuple):
    """The description in `model.json`, the model, and why it has no shared library, if so."""

    about: dict[str, Any]
    model: Model
    link_failure: str | None


def build(
    folder: Path, name: str, machine: Machine, signature: Signature, trace: Trace, graph: Graph
) -> Build:
    """Write every file. If the library cannot run here, also compile its code for here."""
    memory, names = Memory(graph), [*signature.names, *trace.state_names]
    offsets = [memory.places[view.buffer][1] for view in graph.state]
    about = {
        "format": files.FORMAT,
        "name": name,
        "target": machine.name,
        "library": files.library_name(name, machine),
        "link": shlex.join(files.link_command(name, machine)),
        "inputs": _described(names, graph.inputs),
        "outputs": _described([*trace.output_names, *trace.state_names], graph.outputs),
        "state": [
            part | {"offset": offset}
            for part, offset in zip(
                _described(trace.state_names, graph.state), offsets, strict=True
            )
        ],
        "arguments": signature.arguments,
        "returns": trace.returns,
    }
    module = Library(graph, memory, name, names, machine).module
    (folder / f"{name}.o").write_bytes(compiler.object_file(module, machine.target))
    (folder / "weights.bin").write_bytes(memory.weights.data)
    files.write_texts(folder, about)
    failure = files.link(folder, name, machine)
    if machine.runs_here and not failure:
        return Build(about, Model(folder=folder), None)
    compiled = compiler.Compiled(Library(graph, memory, name, names, None).module)
    library = {f"{name}_{part}": compiled.function(f"{name}_{part}") for part in SIGNATURES}
    return Build(about, Model(folder=folder, library=library), failure)


def _described(names: Sequence[str], views: Sequence[View]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": str(view.dtype).removeprefix("torch."),
            "shape": [size if is_fixed(size) else str(size) for size in view.shape],
        }
        for name, view in zip(names, views, strict=True)
    ]
