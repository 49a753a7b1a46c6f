"""Files that a command writes: checked before the work, and written whole after it.

One that exists is replaced only if it is empty, or an unedited earlier output of its kind.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from slicewise.files.paths import write_whole
from slicewise.report.formats import Format
from slicewise.runs.folder import RunFolder
from slicewise.spec.errors import InputError

AnyPath = str | os.PathLike[str]

# A run may not have written these yet, or may have left them empty.
_OF_A_RUN = (
    *("metrics.jsonl", "events.jsonl", "mllog.txt"),
    *("checkpoints", "tokenizer", "base-weights"),
)


class Output:
    """A link is written through, and a pipe or a terminal is written to."""

    def __init__(self, name: AnyPath, label: str, remedy: str) -> None:
        self._label, self._remedy = label, remedy
        self._named, self.path = Path(os.path.expanduser(name)), _resolved(name)

    def check(self, is_replaceable: Callable[[Path], bool]) -> None:
        with self._explained():
            if self._is_stream():
                return
            if self.path.exists():
                found = self.path.stat()
                if not self.path.is_file() or (found.st_size and not is_replaceable(self.path)):
                    raise self.refusal(
                        "would overwrite a file that is not an earlier output of this kind, or "
                        "has been edited since; move it away, or"
                    )
                if not found.st_mode & stat.S_IWUSR:
                    raise self.refusal("is read-only; move it away, or")
            if self.path.parent.is_dir() and not os.access(self.path.parent, os.W_OK):
                raise self.refusal("is in a read-only folder;")

    def write(self, content: bytes) -> None:
        with self._explained():
            if self._is_stream():
                self._named.write_bytes(content)
                return
            mode = self.path.exists() and stat.S_IMODE(self.path.stat().st_mode)
            write_whole(self.path, content)
            if mode:
                self.path.chmod(mode)

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self._label} {problem} {self._remedy}")

    def _is_stream(self) -> bool:
        return self._named.is_char_device() or self._named.is_fifo()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.refusal(f"can't be written: {error.strerror}; mend that, or") from None


class TextOutput:
    """It is checked when it is made, and again when its text is known."""

    def __init__(self, file: Output, form: Format) -> None:
        self._file, self._form = file, form
        self.check()

    def check(self, text: str | None = None) -> None:
        self._file.check(lambda path: self._form.is_replaceable(path, text))

    def write(self, text: str) -> None:
        self.check(text)
        self._file.write(self._form.signed(text).encode())


class Outputs:
    """The files that options such as --html name."""

    def __init__(
        self, inputs: Iterable[object], **by_option: tuple[AnyPath | None, Format]
    ) -> None:
        self._files: dict[str, TextOutput] = {}
        taken = list(inputs)
        for option, (name, form) in by_option.items():
            if name is not None:
                self._files[option] = TextOutput(option_output(option, name, taken), form)
                taken.append(name)

    def write(self, **contents: Callable[[], str]) -> None:
        """Only those that were asked for are made, and a refusal of one writes none."""
        texts = {file: contents[option]() for option, file in self._files.items()}
        for file, text in texts.items():
            file.check(text)
        for file, text in texts.items():
            file.write(text)


def option_output(option: str, name: AnyPath, inputs: Iterable[object] = ()) -> Output:
    """Refuses the places where no output may go, whatever they hold."""
    file = Output(name, f"--{option} {name}", "choose another name")
    if file.path in (_resolved(one) for one in inputs if isinstance(one, str | os.PathLike)):
        raise file.refusal("would overwrite an input or output;")
    if os.path.isdir(file.path) or not os.path.isdir(file.path.parent):
        raise InputError(f"--{option} {name} should be a file in a folder that exists")
    for part in (file.path, *file.path.parents):
        if part.name in _OF_A_RUN and RunFolder(part.parent).exists:
            raise file.refusal(f"would overwrite the {part.name} of the run in {part.parent};")
    return file


def study_output(folder: RunFolder, name: str, form: Format) -> TextOutput:
    label = os.path.join(folder.name, name)
    return TextOutput(Output(str(folder.path / name), label, "choose another run.dir"), form)


def _resolved(name: AnyPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))
