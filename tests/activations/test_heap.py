"""The process's memory, with glibc."""

import json

import pytest
from support import needs_kernels, python

from wolfling import jit
from wolfling.heap import glibc

SCRIPT = """
import json, os, resource, torch
from torch import nn
import wolfling as wf
from wolfling.heap import glibc

torch.set_num_threads(1)
model = nn.Sequential(*(part for _ in range(24) for part in (nn.Linear(64, 64), nn.ReLU())))
x = torch.randn(32768, 64)  # Each layer saves 8.4 MB.

def iteration():
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model(x).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults

model(x[:64]).sum().backward()
before = glibc.resident_bytes()
with wf.compress_activations(model, 4):
    faults = [iteration() for _ in range(3)][-1]
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
after = glibc.resident_bytes()
iteration()  # With the allocator as it was.
wf.compress_activations(model)  # A process may end with the handle open.
print(json.dumps([1024 * int(peak.split()[1]) - before, after - before, faults]))
"""


@needs_kernels
@pytest.mark.skipif(not (glibc.library() and jit.shortcuts()), reason="needs glibc")
def test_freed_memory_is_reused_and_stays_out_of_the_peak():
    peak, left, faults = json.loads(python(SCRIPT))
    saved = 24 * 32768 * 64 * 4
    assert peak < 0.8 * saved  # The compiler's code is half of this.
    assert left < 0.3 * saved
    assert faults * 4096 < 0.5 * saved  # An iteration allocates five times `saved`.
