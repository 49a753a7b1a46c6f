"""A plugin's source, and a digest of it that tells whether it has been edited."""

import ast
import dataclasses
import hashlib
import inspect
import linecache
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
)


class Code(NamedTuple):
    digest: str
    files: dict[str, str]  # their texts by relative path, the one that registers first


def code_of(thing: Any) -> Code:
    """For something that is being registered: the file that does so, those of its functions, and
    the modules beside them that they import. The numbers that its functions have captured count
    too, since a script may take them from its arguments. Comments and file names don't."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] == "slicewise":
        frame = frame.f_back
    reached = list(_reached(thing, set()))
    functions = [one for one in reached if isinstance(one, FunctionType)]
    files: dict[str, str] = {}
    _collect(frame.f_code.co_filename, frame.f_globals, files)
    for function in functions:
        _collect(function.__code__.co_filename, function.__globals__, files)
    parts: list[Any] = sorted(set(map(_without_comments, files.values())))
    for one in reached:
        if not isinstance(one, FunctionType):
            parts.append(one)
        elif not linecache.getlines(one.__code__.co_filename):  # as in `python -c`
            parts += map(_instructions, _nested(one.__code__))
    return Code(hashlib.sha256(repr(parts).encode()).hexdigest()[:8], files)


def _reached(thing: Any, seen: set[int]) -> Iterator[Any]:
    """The user's own functions that `thing` holds or calls, and the numbers that they use."""
    if isinstance(thing, int | float):
        yield thing
        return
    if id(thing) in seen:
        return
    seen.add(id(thing))
    parts: list[Any] = []
    if isinstance(thing, partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, type):
        parts = [member for member in vars(thing).values() if inspect.isfunction(member)]
    elif dataclasses.is_dataclass(thing):
        parts = [value for value in vars(thing).values() if callable(value)]
    elif callable(thing) and inspect.isfunction(function := inspect.unwrap(thing)):
        if function.__code__.co_filename.startswith((*_LIBRARIES, "<frozen")):
            return
        yield function
        names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
        parts = [*map(function.__globals__.get, names), *(function.__defaults__ or ())]
        with suppress(ValueError):  # a variable that has no value yet
            parts += [cell.cell_contents for cell in function.__closure__ or ()]
    for part in parts:
        yield from _reached(part, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> tuple[Any, ...]:
    constants = [one for one in code.co_consts if isinstance(one, int | float | str | tuple)]
    return code.co_code, code.co_names, constants


def _collect(file: str, namespace: dict[str, Any], files: dict[str, str]) -> None:
    """Add a module's text to `files`, and that of the modules under its root that it imports."""
    path, package = Path(file), namespace.get("__package__") or ""
    root = path.absolute().parents[len(package.split(".")) if package else 0]
    installed = any(root.glob("*.dist-info"))  # then the modules beside it are other packages
    own = package.partition(".")[0] or path.stem
    waiting = [path]
    while waiting:
        path = waiting.pop()
        name = path.absolute().relative_to(root)
        linecache.checkcache(str(path))
        lines = linecache.getlines(str(path))  # which also has a notebook's cells
        if not lines or files.get(name.as_posix()) == "".join(lines):
            continue
        key = name.as_posix() if name.as_posix() not in files else f"{len(files)}/{name}"
        files[key] = "".join(lines)
        for parts in _imports(files[key], name.parent.parts):
            if parts[0] != "slicewise" and (parts[0] == own or not installed):
                module = root.joinpath(*parts)
                waiting += filter(Path.is_file, (module.with_suffix(".py"), module / "__init__.py"))
        waiting = [one for one in waiting if one.relative_to(root).as_posix() not in files]


def _imports(text: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Each module that may be meant, and each package on the way to it."""
    with suppress(SyntaxError):  # a notebook's cell need not be Python alone
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start: tuple[str, ...] = ()
                if isinstance(node, ast.ImportFrom):
                    start = package[: len(package) + 1 - node.level] if node.level else ()
                    start += tuple(node.module.split(".")) if node.module else ()
                for alias in node.names:
                    parts = (*start, *alias.name.split("."))
                    yield from (parts[: n + 1] for n in range(len(parts)))


def _without_comments(text: str) -> str:
    lines = text.split("\n")
    with suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(iter([f"{line}\n" for line in lines]).__next__):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                lines[row - 1] = lines[row - 1][:column]
    return "\n".join(line.rstrip() for line in lines if line.strip())
