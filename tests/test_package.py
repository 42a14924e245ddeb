import ast
import collections
import runpy
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "dialac_jax"
LAYERS = [
    {"errors", "files", "host", "names", "references", "terminal", "devices", "keys", "sources"},
    {"lease", "provenance", "batch_sizes", "workers"},
    {"agent"},
    {"batching", "geometry", "statistics", "perturbation", "attacks", "shifts"},
    {"policy", "perceptual", "defences"},
    {"envs"},
    {"play"},
    {"detection", "training"},
    {"results"},
    {"analysis"},
    {"stages"},
    {"report"},
    {"sweep", "evaluation"},
    {"cli", "__main__", "__init__"},
]
LAYER_OF = {name: level for level, names in enumerate(LAYERS) for name in names} | {
    "__version__": 0
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "dialac_jax" and len(name) > 1)


def test_a_layer_imports_only_from_those_above_it():
    upward = [
        (path.name, part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
        if LAYER_OF[part] > LAYER_OF[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_importing_loads_no_emulator_or_plotting_and_changes_no_setting():
    program = """
import sys, dialac_jax.cli.main
assert "jax" not in sys.modules
import jax, dialac_jax as dx
before = dict(jax.config.values)
assert all(getattr(dx, name) for name in dx.__all__)
assert not {"envpool", "gymnax", "matplotlib", "pandas", "torch"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_each_class_name_stands_for_one_class():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("__init__.py")}
    assert set(listed) == found | {"dialac_jax.experiments"}


def test_make_passes_awkward_values_as_text():
    value = "it's $(HOME) `x` a;b"
    command = subprocess.run(
        ["make", "-ns", "experiment", f"POLICY={value}", "ARGS="],
        cwd=ROOT,
        capture_output=True,
        text=True,
    ).stdout
    flags = command.splitlines()[-1].split(" run ", 1)[1]
    assert (
        subprocess.run(f"printf %s {flags}", shell=True, capture_output=True, text=True).stdout
        == f"--policy={value}"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("own_network", "flipped 100%"), ("monitor_in_scan", "alarm at step 60 (")],
)
def test_examples_run(name, expected, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out
