"""Every snippet in the README and the docs runs, and every link between them leads somewhere.

A page's snippets run in order, in one folder and one namespace. A Python snippet whose first line
is `# name.py` is also saved under that name. Experiments are made small.
"""

import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

from dialac_jax.cli.commands import PERTURBED
from dialac_jax.cli.main import main
from dialac_jax.stages import pipeline
from dialac_jax.stages.config import resolve
from tests.support import ROOT, torch_save, unpacked

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LIMITS = {
    "evaluate.games": 2,
    "evaluate.game_max_steps": 30,
    "evaluate.episodes": 2,
    "evaluate.max_steps": 30,
    "evaluate.calibration_episodes": 3,
    "evaluate.offline_states": 4,
    "evaluate.controls": False,
    "evaluate.film_steps": 0,
}
SHORT_TRAINING = {
    "steps": 300,
    "warmup_steps": 100,
    "envs": 4,
    "batch_size": 8,
    "samples_per_step": 0.25,
}
SHORT_TRAINING |= {"capacity_steps": 1000, "validation_games": 1, "validation_max_steps": 10}
# Each would add its compilation to every page. Other tests run them.
LEFT_OUT = (
    "fgsm",
    "carlini_wagner",
    "elastic_net",
    "nesterov",
    "brightness_contrast",
    "dct",
    "noise",
)
HOURS_LONG_SWEEPS = ("study", "audit", "robustness")


def snippets(page):
    return [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"](docs/{p.name}) |" not in PAGES[0].read_text()] == []


def in_miniature(config, overrides, has_monitor):
    whole, small = resolve(config, overrides), dict(LIMITS)
    small |= {f"conditions.{c.name}.modes": () for c in whole.conditions if c.name in LEFT_OUT}
    small["diagnose.monitor"] = has_monitor and whole.diagnose.monitor
    if whole.asks_for_training:
        small |= {f"train.{name}": value for name, value in SHORT_TRAINING.items()}
    return resolve(config, dict(overrides) | small)


def lay_out_the_readers_files(folder):
    """The checkpoints that the docs take their reader to have."""
    unpacked("sb3-dqn", folder).rename(folder / "model.zip")
    rng = np.random.default_rng(0)
    shapes = {"0.weight": (16, 8), "0.bias": (16,), "2.weight": (4, 16), "2.bias": (4,)}
    torch_save({name: rng.normal(size=shape) for name, shape in shapes.items()}, folder / "ppo.pth")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]>'
        " agent (float[1, 4, 84, 84] obs) => (float[1, 6] q)"
        " { flat = Flatten(obs)\n q = MatMul(flat, weights) }"
    )
    weights = np.float32(rng.normal(size=(4 * 84 * 84, 6)))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, folder / "model.onnx")


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        # The recipe's last line is the command. Tests and benchmarks are not started.
        recipe = subprocess.check_output(["make", "-ns", *arguments], cwd=ROOT, text=True)
        if (command := recipe.splitlines()[-1]).startswith(".venv/bin/dialac"):
            run_line(command.removeprefix(".venv/bin/"))
    elif program == "dialac":
        is_too_long = arguments[0] in HOURS_LONG_SWEEPS
        allowed = (0, PERTURBED) if arguments[0] == "check" else (0,)
        assert main(arguments + ["--dry-run"] * is_too_long) in allowed, line
    else:
        subprocess.run(re.sub("^python", sys.executable, line), shell=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_its_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    has_monitor = page.name == "monitor.md"
    monkeypatch.setattr(pipeline, "resolve", lambda *given: in_miniature(*given, has_monitor))
    lay_out_the_readers_files(tmp_path)
    names = {"__name__": "__main__"}
    for snippet in snippets(page):
        assert snippet.info in ("python", "sh", "text"), "Mark output as text."
        if snippet.info == "python":
            if saved := re.match(r"# (\w+\.py)\n", snippet.content):
                (tmp_path / saved[1]).write_text(snippet.content)
            exec(compile(snippet.content, f"{page.name}:{snippet.map[0]}", "exec"), names)
        elif snippet.info == "sh":
            for line in snippet.content.replace("\\\n", " ").splitlines():
                if shlex.split(line, comments=True):
                    run_line(line)
    sys.modules.pop("mine", None)
