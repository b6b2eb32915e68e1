"""The built package, and the direction of its imports."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

from support import FASTEST, python

ROOT = Path(__file__).parents[2]
LAYERS = [
    *(
        "_compat",
        "files",
        "ranges",
        "selection",
        "coupling",
        "probing",
        "linalg",
        "jit",
        "ops",
        "rules",
        "sets",
    ),
    *("methods", "engine", "optim", "compress", "inference", "lab"),
]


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


def test_imports_point_one_way():
    source = ROOT / "src/wolfling"
    for path in source.rglob("*.py"):
        layer = path.relative_to(source).parts[0].removesuffix(".py")
        allowed = LAYERS[: LAYERS.index(layer) + 1] if layer in LAYERS else LAYERS
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("wolfling."):
                assert node.module.split(".")[1] in allowed, path
