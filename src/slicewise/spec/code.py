"""A plugin's source, and a digest of it that tells whether it has been edited."""

import ast
import dis
import hashlib
import inspect
import linecache
import os
import sys
import sysconfig
import tokenize
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_OURS_AND_PYTHONS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/", "<frozen")


class Code(NamedTuple):
    digest: str
    files: dict[str, str]  # their texts by relative path, the main one first


class PluginSource:
    """Of something that is being registered. Comments and file names never count.

    A module counts whole, with the modules beside it that it imports. A script or a notebook also
    holds the calls that train, so of it only the functions that are used count, as they are when
    a run starts. The values that functions take from outside count too, as from `sys.argv`.
    """

    def __init__(self, thing: Any) -> None:
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__", "").partition(".")[0] == "slicewise":
            frame = frame.f_back
        self._thing, self._in_script = thing, frame.f_globals.get("__name__") == "__main__"
        self._files: dict[str, str] = {}
        self._modules: set[str] = set()  # whose texts are in `_files`
        self._read: dict[str, list[str]] = {}  # as they were when Python ran them
        self._empty: set[int] = set()  # containers that are for the code's own notes
        if not self._in_script:
            self._add_module(frame.f_globals)
        self._first = self._now()

    def code(self) -> Code:
        return self._now() if self._in_script else self._first

    def _now(self) -> Code:
        values, script = [], []
        for one in self._reached(self._thing, frozenset(vars(self._thing)), set()):
            if isinstance(one, ModuleType):
                self._add_module(vars(one))
            elif not isinstance(one, FunctionType):
                values.append(one)
            elif not (lines := self._lines(one.__code__.co_filename)):  # as in `python -c`
                values += map(_instructions, _nested(one.__code__))
            elif one.__globals__.get("__name__") == "__main__":
                script.append("".join(inspect.getblock(lines[one.__code__.co_firstlineno - 1 :])))
            else:
                self._add_module(one.__globals__)
        files = self._files
        if script:
            files = {"script.txt": "\n\n".join(dict.fromkeys(script)), **files}
        texts = sorted(set(map(without_comments, files.values())))
        return Code(hashlib.sha256(repr((texts, values)).encode()).hexdigest()[:8], dict(files))

    def _reached(self, thing: Any, names: frozenset[str], seen: set[Any]) -> Iterator[Any]:
        """The user's own functions and modules, and the values that they use. Of an object, a
        module or a dict, those are the ones with `names` that the function has."""
        if isinstance(thing, int | float | str):
            if not (isinstance(thing, str) and os.path.isabs(thing)):  # which differs by machine
                yield thing
            return
        if isinstance(thing, list | dict | set) and not thing:
            self._empty.add(id(thing))
        if thing is None or (id(thing), names) in seen or id(thing) in self._empty:
            return
        seen.add((id(thing), names))
        parts: list[Any] = []
        if isinstance(thing, partial):
            parts = [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, list | tuple):
            parts = list(thing)
        elif isinstance(thing, Mapping):
            parts = [thing[key] for key in thing if key in names] or list(thing.values())
        elif isinstance(thing, type):
            owners = [
                one for one in thing.__mro__ if not _is_library(sys.modules.get(one.__module__))
            ]
            members = [member for owner in owners for member in vars(owner).values()]
            parts = [one for one in members if inspect.isfunction(inspect.unwrap(one))]
        elif hasattr(thing, "tobytes") and not isinstance(thing, ModuleType):
            parts = [hashlib.sha256(thing.tobytes()).hexdigest()]
        elif isinstance(thing, ModuleType) and _is_library(thing):
            return
        elif inspect.isfunction(function := inspect.unwrap(thing)):
            if "__create_fn__" in function.__code__.co_qualname:  # a dataclass has generated it
                return
            yield function.__name__
            if _is_library_file(function.__code__.co_filename):
                return
            yield function
            names, parts = _uses(function)
        else:
            if isinstance(thing, ModuleType):
                yield thing
            parts = [
                type(thing),
                getattr(thing, "__self__", None),
                getattr(thing, "__func__", None),
            ]
            parts += [_stored_attribute(thing, name) for name in sorted(names)]
        for part in parts:
            yield from self._reached(part, names, seen)

    def _lines(self, file: str) -> list[str]:
        if file not in self._read:
            linecache.checkcache(file)
            self._read[file] = linecache.getlines(file)  # which also has a notebook's cells
        return self._read[file]

    def _add_module(self, namespace: dict[str, Any]) -> None:
        if (file := namespace.get("__file__")) and file not in self._modules:
            self._modules.add(file)
            for name, text in module_texts(Path(file), namespace.get("__package__") or "").items():
                if self._files.setdefault(name, text) != text:
                    self._files[f"{len(self._files)}/{name}"] = text


def _uses(function: FunctionType) -> tuple[frozenset[str], list[Any]]:
    """The names and texts in a function, and what it takes from outside and does not set."""
    codes = list(_nested(function.__code__))
    instructions = [one for code in codes for one in dis.get_instructions(code)]
    read, written = (
        {one.argval for one in instructions if one.opname in kinds}
        for kinds in (("LOAD_GLOBAL",), ("STORE_GLOBAL", "STORE_DEREF"))
    )
    values = [function.__globals__.get(name) for name in sorted(read - written)]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            values.append(None if name in written else cell.cell_contents)
    words = (word for code in codes for word in (*code.co_names, *code.co_consts))
    return frozenset(word for word in words if isinstance(word, str)), values


def _stored_attribute(thing: Any, name: str) -> Any:
    """With no code of the object's run."""
    value = inspect.getattr_static(thing, name, None)
    return getattr(thing, name, None) if inspect.ismemberdescriptor(value) else value


def _is_library(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return _is_library_file(getattr(module, "__file__", None) or "<frozen")


def _is_library_file(file: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(installed) or file.startswith(_OURS_AND_PYTHONS)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> tuple[Any, ...]:
    constants = [one for one in code.co_consts if isinstance(one, int | float | str | tuple)]
    return code.co_code, code.co_names, constants


def module_texts(file: Path, package: str = "") -> dict[str, str]:
    """A module's text and that of each beside it that it imports, by path from their root."""
    root = file.absolute().parents[len(package.split(".")) if package else 0]
    installed = any(root.glob("*.dist-info"))  # then the modules beside it are other packages
    own = package.partition(".")[0] or file.stem
    texts: dict[str, str] = {}
    waiting = [file.absolute()]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root)
        if name.as_posix() in texts or path.suffix in (".so", ".pyc") or not path.is_file():
            continue
        texts[name.as_posix()] = text = decode_source(path.read_bytes())
        for parts in _imports(text, name.parent.parts):
            if parts[0] != "slicewise" and (parts[0] == own or not installed):
                module = root.joinpath(*parts)
                waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return texts


def _imports(text: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Each module that may be meant, and each package on the way to it."""
    with suppress(SyntaxError):  # which Python reports if it is ever imported
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start: tuple[str, ...] = ()
                if isinstance(node, ast.ImportFrom):
                    start = package[: len(package) + 1 - node.level] if node.level else ()
                    start += tuple(node.module.split(".")) if node.module else ()
                for alias in node.names:
                    parts = (*start, *alias.name.split("."))
                    yield from (parts[: n + 1] for n in range(len(parts)))


@cache
def without_comments(text: str) -> str:
    lines = text.split("\n")
    with suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(iter([f"{line}\n" for line in lines]).__next__):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                lines[row - 1] = lines[row - 1][:column]
    return "\n".join(line.rstrip() for line in lines if line.strip())
