"""The processor that code is generated for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from wolfling.jit import switches

_NEEDS = {"avx512f": ("avx2", "fma", "f16c"), "avx2": ("avx",), "f16c": ("avx",)}


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's names.

    Attributes:
        features: Instruction sets to add (`+avx2`) or remove (`-sve`). Later ones win.
    """

    triple: str
    cpu: str
    features: tuple[str, ...]

    @property
    def is_arm(self) -> bool:
        return _is_arm(self.triple)

    @property
    def lanes(self) -> int:
        """The float32 numbers in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def has(self, name: str) -> bool:
        signs = [feature[0] for feature in self.features if feature[1:] == name]
        return signs[-1:] == ["+"] and all(map(self.has, _NEEDS.get(name, ())))

    def machine(self, jit: bool = True) -> llvm.TargetMachine:
        """Return a new code generator, for memory or else for an object file."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        model = {"jit": True} if jit else {"codemodel": "small", "reloc": "pic"}
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, ",".join(self.features), **model)


def describe(
    triple: str, cpu: str, found: dict[str, bool], removed: tuple[str, ...] = ()
) -> Target:
    """Return the target for a processor that reports the features `found`."""
    if unknown := set(removed) - set(found) - {"sve"}:
        raise ValueError(
            f"WOLFLING_CPU_FEATURES names {min(unknown)!r}, which is no feature of this processor."
        )
    if _is_arm(triple):
        # A core's name implies SVE even where the system has switched it off.
        cpu, removed = "generic", (*removed, "sve")
    reported = (f"{'+' if present else '-'}{name}" for name, present in sorted(found.items()))
    return Target(triple, cpu, (*reported, *(f"-{name}" for name in removed)))


@cache
def host() -> Target:
    """Return this machine, less the features that `WOLFLING_CPU_FEATURES` removes."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        found = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # Some systems do not tell, so use what every processor of the kind has.
        cpu, found = "generic", {}
    return describe(triple, cpu, found, switches.removed_features())


def _is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))
