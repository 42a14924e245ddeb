"""A user's own agent or environment, named as `module:function` or `path/to/file.py:function`."""

import importlib
import importlib.util
import inspect
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dialac_jax.errors import DialacError, unknown


class Reference(NamedTuple):
    module: str
    function: str

    def __str__(self) -> str:
        return f"{self.module}:{self.function}"

    @property
    def is_file(self) -> bool:
        return self.module.endswith(".py")

    @property
    def label(self) -> str:
        """For the names of folders and of policies."""
        return f"{Path(self.module).stem if self.is_file else self.module}.{self.function}"

    def located(self) -> "Reference":
        """One that holds in any folder. Refuses a missing module, without running any of it."""
        if self.is_file:
            path = Path(self.module).expanduser()
            if not path.is_file():
                raise unknown("file", self.module, map(str, path.parent.glob("*.py")))
            return self._replace(module=str(path.resolve()))
        _search_in(Path.cwd())
        if not importlib.util.find_spec(self.module.partition(".")[0]):
            raise DialacError(f"There is no module {self.module}, here or installed, for {self}.")
        return self

    def load(self) -> Any:
        module = self.located().module
        if self.is_file:
            _search_in(Path(module).parent)
            names = self.guarded(lambda: runpy.run_path(module, run_name=Path(module).stem))
        else:
            names = vars(self.guarded(lambda: importlib.import_module(module)))
        if self.function not in names:
            public = (name for name in names if not name.startswith("_"))
            raise unknown(f"name in {self.module}", self.function, public)
        return names[self.function]

    def make(self) -> Any:
        """What the function returns. Anything that needs arguments is the thing itself."""
        found = self.load()
        try:
            inspect.signature(found).bind()
        except (TypeError, ValueError):
            return found
        return self.guarded(found) if inspect.isfunction(found) else found

    def guarded(self, users_code: Callable[[], Any]) -> Any:
        try:
            return users_code()
        except DialacError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise DialacError(f"{self}: {type(error).__name__}: {cause}") from error


def as_reference(text: str) -> Reference | None:
    """None for any other name, such as a game's, a policy's or that of a file that exists."""
    parts = re.fullmatch(r"(.+\.py|[\w.]+):(\w+)", text.strip())
    return Reference(*parts.groups()) if parts and not Path(text).exists() else None


def _search_in(folder: Path) -> None:
    """As `python -m` and `python file.py` would. A console script does neither."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
