"""The processors that a model can be exported for."""

from dataclasses import dataclass, replace

from wolfling.export.errors import ExportError
from wolfling.jit.target import Target, host

_AVX2 = ("avx", "avx2", "fma")
_X86 = {
    "avx512": (*_AVX2, "f16c", "avx512f", "avx512dq", "avx512bw", "avx512vl"),
    "avx2": _AVX2,
    "sse2": (),
}
_OTHER_NAMES = {"aarch64": "arm64", "x86-64-v4": "avx512", "x86-64-v3": "avx2", "x86-64": "sse2"}


@dataclass(frozen=True)
class Machine:
    """A kind of processor, on this machine's system if it has the same architecture, or Linux."""

    name: str
    target: Target

    @property
    def needs(self) -> tuple[str, ...]:
        """The instruction sets that not every processor of its architecture has."""
        return _X86.get(self.name, ())

    @property
    def baseline(self) -> Target:
        """What every processor of its architecture runs."""
        return self.target if self.target.is_arm else replace(self.target, features=("+sse2",))

    @property
    def is_foreign(self) -> bool:
        return self.target.is_arm != host().is_arm

    @property
    def runs_here(self) -> bool:
        return not self.is_foreign and all(map(host().has, self.needs))


def machine_for(name: str | None) -> Machine:
    """Return the machine of a name, or else the best that this processor runs."""
    here = host()
    if "windows" in here.triple or not (here.is_arm or here.triple.startswith("x86_64")):
        raise ExportError(f"export needs Linux or macOS on x86-64 or Arm, not {here.triple}.")
    if name is None:
        best = (name for name, needs in _X86.items() if all(map(here.has, needs)))
        name = "arm64" if here.is_arm else next(best)
    name = _OTHER_NAMES.get(name, name) if isinstance(name, str) else name
    if name == "arm64":
        triple = here.triple if here.is_arm else "aarch64-unknown-linux-gnu"
        return Machine(name, Target(triple, "generic", ("+neon",)))
    if not isinstance(name, str) or name not in _X86:
        raise ValueError(f"target must be None, 'avx512', 'avx2', 'sse2' or 'arm64', not {name!r}.")
    if here.is_arm:
        raise ExportError(f"LLVM on Arm cannot assemble the target {name!r}. Export it on x86-64.")
    return Machine(name, Target(here.triple, "x86-64", tuple(f"+{x}" for x in _X86[name])))
