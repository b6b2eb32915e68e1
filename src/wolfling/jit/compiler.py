"""Compiles LLVM modules in memory, and links them to torch's thread pool."""

import ctypes
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir

_lock = threading.Lock()


class Compiled:
    """Machine code, which lives as long as this object."""

    def __init__(self, module: ir.Module) -> None:
        with _lock:
            machine = host_machine()
            for name in module.globals:
                if name.startswith(("Py", "torch_", "aoti_torch_")):
                    link(name)
            self._engine = llvm.create_mcjit_compiler(optimise(module, machine), machine)
            self._engine.finalize_object()

    def function(self, name: str, *argument_types: Any, convention: Any = ctypes.CFUNCTYPE) -> Any:
        """Return a function that, by default, releases the GIL while it runs."""
        return convention(None, *argument_types)(self._engine.get_function_address(name))


def optimise(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return parsed


def host_machine() -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )


@cache
def converts_float16() -> bool:
    """Whether the processor can: every 64-bit Arm core does, and x86 cores that have F16C."""
    return bool(llvm.get_host_cpu_features().get("f16c", True))


@cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def link(name: str) -> None:
    """Let kernels call a function of torch's stable C interface, or of Python's."""
    owner = ctypes.pythonapi if name.startswith("Py") else _torch_library()
    llvm.add_symbol(name, ctypes.cast(getattr(owner, name), ctypes.c_void_p).value)


@cache
def _torch_library() -> ctypes.CDLL:
    (library,) = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*")
    return ctypes.CDLL(str(library))
