"""Compiles LLVM modules in memory, and links them to torch's thread pool."""

import ctypes
import threading
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from wolfling import _compat
from wolfling.jit.target import Target, host

_lock = threading.Lock()


class Compiled:
    """Machine code, which lives as long as this object or any of its functions.

    Args:
        light: Only keep variables in registers and tidy the loops, which saves a third of the
            time. It suits code that needs no inlining and has hoisted what its loops repeat.
    """

    def __init__(self, module: ir.Module, *, light: bool = False) -> None:
        with _lock:
            machine = host().machine()
            for name in module.globals:
                if name.startswith(("Py", "torch_", "aoti_torch_")):
                    link(name)
            self._engine = llvm.create_mcjit_compiler(optimise(module, machine, light), machine)
            self._engine.finalize_object()

    def function(self, name: str, *argument_types: Any, convention: Any = ctypes.CFUNCTYPE) -> Any:
        """Return a function that, by default, releases the GIL while it runs."""
        function = convention(None, *argument_types)(self._engine.get_function_address(name))
        function.owner = self
        return function


def object_file(module: ir.Module, target: Target) -> bytes:
    """Compile a module for any target, as position-independent code for a linker."""
    with _lock:
        llvm.initialize_native_asmparser()
        machine = target.machine(jit=False)
        return machine.emit_object(optimise(module, machine))


def optimise(module: ir.Module, machine: llvm.TargetMachine, light: bool = False) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    if light:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    else:
        passes = builder.getModulePassManager()
    passes.run(parsed, builder)
    return parsed


def converts_float16() -> bool:
    """Whether the processor can: every 64-bit Arm core does, and x86 cores that have F16C."""
    return host().converts_float16


def link(name: str) -> None:
    """Let kernels call a function of torch's stable C interface, or of Python's.

    Raises:
        AttributeError: If there is no such function.
    """
    owner = ctypes.pythonapi if name.startswith("Py") else _compat.c_interface()
    llvm.add_symbol(name, ctypes.cast(getattr(owner, name), ctypes.c_void_p).value)
