"""Names for blocks, objectives, optimizers and families, and the plugins that add to them."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from slicewise.spec.code import Code, PluginSource, module_texts, without_comments
from slicewise.spec.errors import InputError

T = TypeVar("T")
# A function, or "module:name" for one whose module imports JAX, which the planner does without.
Function = Callable[..., Any] | str

_files: dict[Path, list[str]] = {}  # of --plugin, with the code that each had
_task_folders: dict[Path, None] = {}  # of --include-path, whose files are code too
_packages: set[str] = set()  # the entry points that have been loaded
_from_package = ContextVar("from_package", default=False)


class Registry(Generic[T]):
    """A name that a script or `--plugin` registers wins over a built-in one. Installed packages
    are imported only for a name that is neither, so theirs can't. Letter case never counts."""

    def __init__(self, kind: str, built_in: Mapping[str, T]) -> None:
        self.kind, self.built_in = kind, built_in
        self._added: dict[str, tuple[T, PluginSource]] = {}
        self._digests: dict[str, str] = {}  # as they were last seen

    def add(self, name: str, thing: T) -> None:
        name = name.lower()
        if name in self.built_in or name in self._added:
            if _from_package.get():
                return
            _forget_compiled()
        self._added[name] = thing, PluginSource(thing)

    def __getitem__(self, name: str) -> T:
        if (found := self.get(name)) is None:
            raise InputError(
                f"the {self.kind} {name} is unknown; use one of {', '.join(self.all())}, give "
                "the file that adds it as --plugin FILE.py, or install its package"
            )
        return found

    def get(self, name: str) -> T | None:
        name = name.lower()
        if name not in self.built_in and name not in self._added:
            _import_packages()
        return self._added[name][0] if name in self._added else self.built_in.get(name)

    def all(self) -> dict[str, T]:
        _import_packages()
        return {**self.built_in, **{name: thing for name, (thing, _) in self._added.items()}}

    def is_plugin(self, name: str) -> bool:
        return name.lower() in self._added

    def code(self, name: str) -> Code | None:
        """The plugin's source, or None for a name that is built in or unknown."""
        self.get(name)
        if (name := name.lower()) not in self._added:
            return None
        code = self._added[name][1].code()
        if self._digests.get(name, code.digest) != code.digest:
            _forget_compiled()
        self._digests[name] = code.digest
        return code


def _forget_compiled() -> None:
    """A compiled function knows a block only by its name."""
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()


def resolve(function: Function) -> Callable[..., Any]:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function


def load_plugin(name: str) -> None:
    """Run a `--plugin` file. As a script can, it may import the modules that lie beside it."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"--plugin {name} can't be read: {error.strerror}; give a Python file"
        ) from None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = ModuleType(f"plugin_{len(sys.modules)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{name}, line {lines[-1]}" if lines else name
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"--plugin {place}: {cause}") from None
    for file in list(module_texts(path))[1:]:
        taken = sys.modules.get(
            file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        )
        if taken and os.path.realpath(taken.__file__ or "") != os.path.realpath(path.parent / file):
            raise InputError(
                f"--plugin {name}: the {file} beside it has the name of {taken.__file__}, which "
                "Python imports instead; rename it"
            )
    _files[path] = _code_in(path)


def check_plugins_unchanged() -> None:
    """Before starting a process that is to compute what an earlier one did."""
    for path, code in _files.items():
        if _code_in(path) != code:
            raise InputError(
                f"--plugin {path} has changed since this command began; give the command again"
            )


def _code_in(path: Path) -> list[str]:
    return [without_comments(text) for text in module_texts(path).values()]


def any_loaded() -> bool:
    """Whether a plugin's code has run in this process, where it may have changed anything."""
    return bool(_files or _packages)


def plugin_files() -> list[Path]:
    return list(_files)


def include_tasks(name: str | os.PathLike[str]) -> None:
    """Add a folder of lm-eval's task files, for `eval.tasks` and `eval --tasks`."""
    if not (path := Path(os.path.realpath(os.path.expanduser(name)))).is_dir():
        raise InputError(f"--include-path {name} is not a folder; give one with tasks' YAML files")
    _task_folders[path] = None


def task_folders() -> list[Path]:
    return list(_task_folders)


def plugin_options(with_tasks: bool = True) -> list[str]:
    """What gives another process this one's plugins and tasks."""
    tasks = [f"--include-path={path}" for path in _task_folders if with_tasks]
    return [f"--plugin={path}" for path in _files] + tasks


@cache
def _import_packages() -> None:
    token = _from_package.set(True)
    try:
        for plugin in entry_points(group="slicewise.plugins"):
            _packages.add(plugin.value)
            plugin.load()
    finally:
        _from_package.reset(token)
