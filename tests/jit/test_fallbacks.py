"""Machines where a shortcut fails. Each is a child process, which breaks one before it imports."""

import json
import os
import sys

import pytest
from support import python

pytest.importorskip("llvmlite")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It forks, and calls prctl.")

MACHINES = {
    "no llvmlite": "sys.modules['llvmlite'] = None",
    # As systemd's MemoryDenyWriteExecute does. Kernels before Linux 6.3 do not know the call.
    "no executable memory": "if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0): os._exit(0)",
    "no torch library": "torch._C.__file__ = 'missing.so'",
    "all switched off": "os.environ['WOLFLING_DISABLE'] = 'all'",
    "threads switched off": "os.environ['WOLFLING_DISABLE'] = 'threads'",
}

SCRIPT = """
import copy, ctypes, json, os, traceback, warnings
import torch, torch._dynamo
from torch import nn

def work():
    import wolfling as wf
    from pruned import assert_same_outputs, converted
    from wolfling.jit import available, threads

    torch.set_num_threads(2)
    torch.backends.mkldnn.enabled = False  # Its convolutions need executable memory too.
    model = nn.Sequential(nn.Conv2d(3, 40, 3, 2, 1), nn.Flatten(), nn.Linear(640, 60))
    x, twin = torch.randn(8, 3, 8, 8), copy.deepcopy(model)
    for net, optimizer in ((model, wf.Adam), (twin, torch.optim.Adam)):
        optimizer = optimizer(net.parameters(), eps=1e-4)
        for _ in range(2):
            optimizer.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()
    assert_same_outputs(model, twin, x)
    assert_same_outputs(converted(model, x), model, x)
    return available() and (2 if threads.have_pool() else 1)

for name, damage in json.loads(sys.argv[1]).items():
    if not os.fork():
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                exec(damage)
                found = work()
            said = [str(one.message) for one in caught if "wolfling" in str(one.message)]
        except BaseException:
            found, said = "error", [traceback.format_exc()]
        print(json.dumps([name, found, said]), flush=True)
        os._exit(0)
    assert not os.wait()[1], f"{name}: the process crashed"
"""


@pytest.fixture(scope="module")
def outcomes():
    clean = {name: value for name, value in os.environ.items() if name != "WOLFLING_DISABLE"}
    lines = python(SCRIPT, json.dumps(MACHINES), env=clean).splitlines()
    return {name: rest for name, *rest in map(json.loads, lines)}


@pytest.mark.xdist_group("fallbacks")
@pytest.mark.parametrize(
    ("machine", "kernel_threads", "reason"),
    [
        ("no llvmlite", 0, "llvmlite cannot be loaded"),
        ("no executable memory", 0, "may not make memory executable"),
        ("no torch library", 1, "cannot reach torch's thread pool"),
        ("all switched off", 0, None),
        ("threads switched off", 1, None),
    ],
)
def test_results_stay_right_and_one_warning_says_why(outcomes, machine, kernel_threads, reason):
    if machine not in outcomes:
        pytest.skip("This system cannot forbid executable memory.")
    found, said = outcomes[machine]
    assert found == kernel_threads, said
    assert [reason in text for text in said] == [True] * bool(reason)
