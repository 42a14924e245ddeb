"""The commands that repeat a run or a sweep, and those that settle its open verdicts."""

import pprint
import shlex
from pathlib import Path
from typing import NamedTuple

from dialac_jax.analysis.remedies import Remedy
from dialac_jax.analysis.study import Group, Study
from dialac_jax.errors import DialacError
from dialac_jax.files import Json
from dialac_jax.results import manifest
from dialac_jax.results.outputs import SETTINGS_FILE
from dialac_jax.results.records import FROM_PYTHON, TRAINED
from dialac_jax.results.request import Request
from dialac_jax.results.run import Run
from dialac_jax.results.workdir import CONFIG
from dialac_jax.training.run import POLICY_FILE

_FLAGS = ("game", "env", "policy", "vanilla", "robust")
_OWN_EXPERIMENT = "YOUR_EXPERIMENT_FILE"


class Origin(NamedTuple):
    """How the results in a folder were asked for.

    Attributes:
        request: None for a sweep that no command made, or whose command was not recorded.
        settings_file: the text of the experiment file that the request names, where we wrote one.
        trained_policy: the file of a policy that was trained in the folder.
    """

    folder: Path
    request: Request | None
    settings_file: str = ""
    trained_policy: str = ""

    @property
    def repeating(self) -> str | None:
        """It takes the stored weights, since a training that was resumed cannot be repeated."""
        weights = {"policy": self.trained_policy} if self.trained_policy else {}
        again = self._beside(self.folder, "again")
        return _text(_with(self.request, weights), again) if self.request else None

    def settling(self, remedy: Remedy, group: Group) -> str | None:
        if remedy.other:
            return self._other(remedy.other, group.first)
        if not (remedy.overrides and self.request):
            return None
        request = self.request
        if self.settings_file:  # The folder has its own settings, and a run withdraws that file.
            request = Request(request.command, "", request.overrides)
        return _text(_with(request, remedy.overrides), self.folder)

    def _other(self, request: Request, run: Run) -> str:
        """Another experiment in this run's game. A sweep trains agents of its own."""
        subject = _subject(run)
        if request.command == "run":
            subject |= _way_of_loading(run)
        else:
            subject = {name: x for name, x in subject.items() if name in ("game", "env")}
        return _text(_with(request, subject), self._beside(run.workdir.path, request.experiment))

    def _beside(self, namesake: Path, suffix: str) -> Path:
        folder = self.folder if self.folder.name.strip(".") else self.folder.resolve()
        return folder.with_name(f"{namesake.resolve().name}-{suffix}")


def origin_of(study: Study) -> Origin:
    folder, run = study.folder, study.runs[0]
    if study.statuses:
        return Origin(folder, manifest.read_request(folder))
    # A job that is run by hand with other settings no longer counts in its sweep.
    if (folder / manifest.RECORD).exists() and (asked := manifest.read_request(folder.parent)):
        return Origin(folder.parent, asked)
    config, request, text = run.diagnosis.config, _last_request(run), ""
    if not request and _holds_users_code(config):
        request = Request("run", _OWN_EXPERIMENT, {})
    elif not request:
        request = Request("run", str(folder / SETTINGS_FILE), {})
        text = f"def get_config():\n    return {pprint.pformat(config, sort_dicts=False)}\n"
    settings = {name: x for name, x in request.overrides.items() if name not in _FLAGS}
    request = Request(request.command, request.experiment, _subject(run) | settings)
    trained = _trained_policy(run) if run.evaluation.policy == TRAINED else ""
    return Origin(folder, request, text, trained)


def _last_request(run: Run) -> Request | None:
    """None where a later command has changed the settings without making new results."""
    try:
        run.workdir.read(CONFIG)  # It refuses a damaged one without a word on the terminal.
        last = run.workdir.last_command()
    except DialacError:
        return None
    return last.request if last and last.config == run.diagnosis.config else None


def _holds_users_code(config: Json) -> bool:
    sections = (config.get(name, {}) for name in ("conditions", "monitor_conditions"))
    functions = (entry["function"] for section in sections for entry in section.values())
    return bool(config.get("detectors")) or any(":" in function for function in functions)


def _subject(run: Run) -> dict[str, str]:
    """As the run found them, so that they hold in any folder."""
    config = run.diagnosis.config
    named = {name: config.get(name) for name in ("env", "policy", "defence")}
    named = ({} if named["env"] else {"game": run.evaluation.game}) | named
    return {name: value for name, value in named.items() if value}


def _way_of_loading(run: Run) -> dict[str, str]:
    config = run.diagnosis.config
    weights = {"policy": _trained_policy(run)} if run.evaluation.policy == TRAINED else {}
    return weights | {
        f"{section}.{name}": str(value)
        for section in ("imported", "preprocessing")
        for name, value in config.get(section, {}).items()
        if value is not None
    }


def _trained_policy(run: Run) -> str:
    return str(run.workdir.path / POLICY_FILE)


def _with(request: Request, overrides: dict[str, str]) -> Request:
    return Request(request.command, request.experiment, request.overrides | overrides)


def _text(request: Request, folder: Path) -> str:
    if FROM_PYTHON in request.overrides.values() and request.command == "run":
        return _python_call(request, folder)
    usual = "default" if request.command == "run" else request.command
    words = ["dialac", request.command]
    if request.experiment not in (usual, ""):
        words.append(_flag("config", request.experiment))
    for name, value in request.overrides.items():
        words.append(_flag(_flag_name(request.command, name, value), value))
    return " ".join([*words, _flag("workdir", str(folder))])


def _flag_name(command: str, setting: str, value: str) -> str:
    if setting == "sweep.games" and not value.startswith(("(", "[")):
        return "game"
    has_flag = setting in _FLAGS and (command, setting) != ("audit", "policy")
    return setting if has_flag else f"config.{setting}"


def _flag(name: str, value: str) -> str:
    value = "MODULE:FUNCTION" if value == FROM_PYTHON else value
    return f"{shlex.quote(f'--{name}')}={shlex.quote(value)}"


def _python_call(request: Request, folder: Path) -> str:
    """For an agent that was given as an object, which the reader still holds."""
    overrides = {name: x for name, x in request.overrides.items() if name not in _FLAGS}
    env = request.overrides.get("env") or request.overrides.get("game")
    arguments = ["agent", "env" if env == FROM_PYTHON else repr(env)]
    arguments.append(f"config={request.experiment or str(folder / SETTINGS_FILE)!r}")
    arguments += [f"overrides={overrides!r}"] if overrides else []
    return f"dx.evaluate({', '.join(arguments)}, workdir={str(folder)!r})"
