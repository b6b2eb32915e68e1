"""The built package, and the direction of its imports."""

import subprocess
import sys
import zipfile
from pathlib import Path

from support import FASTEST, python

ROOT = Path(__file__).parents[2]


def test_the_wheel_steps_outside_the_checkout_and_loads_no_lab(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert {"wolfling/py.typed", "wolfling/lab/report/page.html"} <= set(wheel.namelist())
        wheel.extractall(site := tmp_path / "site")
    code = """
sys.path.insert(0, sys.argv[1])
import torch, wolfling as wf
x = torch.ones(3, requires_grad=True)
x.sum().backward()
(optimizer := wf.FWAdaBound([x])).step()
print(wf.__file__.startswith(sys.argv[1]), *optimizer.backends(), "wolfling.lab" in sys.modules)
"""
    assert python(code, site, cwd=tmp_path).split() == ["True", FASTEST, "False"]
