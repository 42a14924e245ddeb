"""A report of each kind, made once for all the tests of a process."""

import html
import json
import re
import shutil

import dialac_jax as dx
from dialac_jax.cli.main import main
from dialac_jax.report.page import write_report
from dialac_jax.stages.config import load_config
from tests.support import cartpole_policy, extracted, quick_config, tiny_policy

AWKWARD = "[<b>&_%$x^$ 'y' \"z\" </script>"
EXPERIMENT = f"""
from dialac_jax.stages.conditions import condition
from dialac_jax.stages.config import load_config


def get_config():
    config = load_config("smoke")
    config.evaluate.update(games=4, game_max_steps=60, episodes=4, calibration_episodes=4)
    config.conditions = {{
        "fgsm": condition("fgsm"),
        "blur": condition("blur", sigma=(0.5, 1.0)),
        {AWKWARD!r}: condition("noise", ("closed_loop",), size=0.0),
    }}
    return config
"""
KINDS = ("run", "released", "sweep", "audit", "robustness")


def reported(kind, tmp_path_factory):
    """The folder of one of `KINDS`."""
    folder = tmp_path_factory.getbasetemp() / f"report-{kind}" / "my runs"
    if (folder / "report.html").exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    if kind == "run":
        (experiment := folder.with_name("mine.py")).write_text(EXPERIMENT)
        dx.save_policy(tiny_policy(), policy := folder.with_name("it's.safetensors"))
        flags = f"--config={experiment}", f"--policy={policy}", f"--workdir={folder}"
        assert main(["run", "--game=Pong", "--config.seed=3", *flags]) == 0
    elif kind == "robustness":
        config = quick_config(**load_config("robustness").conditions)
        config.robustness.update(enabled=True, epsilons=(0.01, 1.0))
        dx.evaluate(cartpole_policy(), config=config, workdir=folder)
    else:
        released = extracted("released-0.2.0", tmp_path_factory)
        shutil.copytree(released / ("atari" if kind == "released" else "audit"), folder)
        if kind == "sweep":  # Under other labels, an audit's jobs are a plain sweep.
            manifest = json.loads((folder / "sweep.json").read_text())
            for job, label in zip(manifest["jobs"], ("first", AWKWARD), strict=True):
                job["label"] = label
            (folder / "sweep.json").write_text(json.dumps(manifest))
        write_report(folder)
    return folder


def as_read(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def commands(folder):
    """As the page shows them. The last is the one that repeats it."""
    page = (folder / "report.html").read_text()
    return list(map(as_read, re.findall(r'<div class="command"><code>(.*?)</code>', page)))
