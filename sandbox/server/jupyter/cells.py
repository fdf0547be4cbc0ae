"""Runs one cell, on the session's thread, and puts what it did into Jupyter's terms."""

import contextlib
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ...box import Sandbox
from ...descriptions import pictures
from ...result import Result, Status
from ...text import first_few, printable
from . import magics
from .messages import JsonObject

# For one cell:
_MAX_PICTURES = 32
_MAX_PICTURE_CHARS = 8 << 20
_MAX_EXPRESSIONS = 32
_MAX_LINKS = 20
_EXCEPTION_NAMES = {
    Status.TIMEOUT: "TimeoutError",
    Status.OUT_OF_MEMORY: "MemoryError",
    Status.DENIED: "PermissionError",
    Status.CRASHED: "SandboxError",
}
# A notebook runs the scripts in a cell's HTML with the user's rights: a way out of the sandbox.
_WITHHELD = re.compile(r"output-\d+\.html|figure-\d+\.svg")
_FIGURE = re.compile(r"figure-\d+\.png")
_HIDDEN = re.compile(r"(^|/)(\.|__pycache__/)")


def failure(name: str, value: str, traceback: list[str] | None = None) -> JsonObject:
    return {"status": "error", "ename": name, "evalue": value, "traceback": traceback or [f"{name}: {value}"]}


@dataclass
class NotebookCell:
    """One execute_request: its code, its user expressions and its execution count."""

    code: str
    expressions: JsonObject
    count: int
    show: Callable[[str, JsonObject], None] | None  # gets each message's type and content; None when silent
    cancel: threading.Event = field(default_factory=threading.Event)
    untold: list[str] = field(default_factory=list)  # notes that wait for a cell that is not silent
    make_link: Callable[[Sandbox, str], str] | None = None  # given a file's path, if the server has links
    _to_link: dict[str, None] = field(default_factory=dict, init=False)  # the files written, in order

    def run(self, box: Sandbox) -> JsonObject:
        """Runs the cell, and returns the content of its reply."""
        reply = self._run_parts(box)
        self._show_links(box)
        return reply

    def _run_parts(self, box: Sandbox) -> JsonObject:
        result = Result(Status.OK)
        self._show_notes()
        for kind, source in magics.split(self.code):
            run = box.python if kind == "python" else box.shell
            result = run(source, on_stream=self.show and self._stream, cancel=self.cancel)
            self._to_link |= dict.fromkeys(result.files)
            if kind == "python":
                self._show_files(box, result)
            if kind == "line" and result.status in (Status.ERROR, Status.DENIED) and not self.cancel.is_set():
                self.untold += filter(None, [result.error])
            elif not result.ok:
                return self._failure(result, "SystemExit" if kind == "python" else "CalledProcessError")
            self._show_notes(*result.notes)
        last_line = self.code.rstrip().rpartition("\n")[2]
        if self.show and result.value is not None and not (last_line[-1:] == ";" and "#" not in last_line):
            self.show("execute_result", {"execution_count": self.count, **_plain(result.value)})
        answers = {
            name: self._evaluate(box, source) if index < _MAX_EXPRESSIONS else _TOO_MANY
            for index, (name, source) in enumerate(self.expressions.items())
        }
        return {"status": "ok", "user_expressions": answers, "payload": []}

    def _stream(self, name: str, text: str) -> None:
        if self.show:
            self.show("stream", {"name": name, "text": text})

    def _show_notes(self, *notes: str) -> None:
        self.untold += notes
        if self.show and self.untold:
            self._stream("stderr", "".join(f"[sandcell] {printable(note)}\n" for note in self.untold))
            self.untold.clear()

    def _show_files(self, box: Sandbox, result: Result) -> None:
        if not (self.show and result.files):
            return
        paths = pictures.made_by(result)
        room = _MAX_PICTURE_CHARS
        left_out = []
        for path in paths[:_MAX_PICTURES]:
            if (
                room > 0
                and (picture := pictures.read(box, path))
                and (room := room - len(picture.base64)) > 0
            ):
                data = {picture.kind: picture.base64, "text/plain": f"<Picture {printable(path)}>"}
                self.show("display_data", {"data": data, "metadata": {}, "transient": {}})
                if _FIGURE.fullmatch(path):
                    self._to_link.pop(path, None)
            else:
                left_out.append(path)
        if left_out := left_out + paths[_MAX_PICTURES:]:
            self._show_notes(f"Too many, too large or not a picture, so not shown: {_short_list(left_out)}")
        if withheld := list(filter(_WITHHELD.fullmatch, result.files)):
            self._show_notes(
                f"HTML and SVG can hold scripts, so are saved and not shown: {_short_list(withheld)}"
            )
        if paths:
            with contextlib.suppress(OSError):  # the next cell tells of any loss
                box.call_in_session(_close_figures)

    def _show_links(self, box: Sandbox) -> None:
        if not (self.show and self.make_link):
            return
        paths = [path for path in self._to_link if not _HIDDEN.search(path)]
        lines = []
        for path in paths[:_MAX_LINKS]:
            try:
                lines.append(f"Download {printable(path)}: {self.make_link(box, path)}")
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                self._show_notes(f"{_short_list([path])} has no link. {cause}.")
        if lines:
            self.show("display_data", {**_plain("\n".join(lines)), "transient": {}})
        if left_out := paths[_MAX_LINKS:]:
            self._show_notes(f"A cell gets {_MAX_LINKS} links, so these have none: {_short_list(left_out)}")

    def _evaluate(self, box: Sandbox, source: object) -> JsonObject:
        result = box.python(f"({source}\n)", cancel=self.cancel)
        if not result.ok:
            return self._failure(result, "SystemExit")
        self._show_notes(*result.notes)
        return {"status": "ok", **_plain(result.value or "None")}

    def _failure(self, result: Result, name_of_an_exit: str) -> JsonObject:
        lines = result.error.split("\n") if result.error else []
        name = _EXCEPTION_NAMES.get(result.status) or result.exception
        value = lines[-1] if lines else ""
        if name == result.exception != "KeyboardInterrupt" and name:
            value = result.exception_message or ""
        elif not name and self.cancel.is_set():
            name = "KeyboardInterrupt"
        elif not name and result.exit_code:
            name = name_of_an_exit
            value = value or f"Exit status {result.exit_code}."
        if not self.show:
            self.untold += result.notes
        name = name or "SandboxError"
        notes = [f"[sandcell] {note}" for note in result.notes]
        return failure(name, value, [*(lines or [f"{name}: {value}"]), *notes])


_TOO_MANY = failure("ValueError", f"A request has at most {_MAX_EXPRESSIONS} user expressions.")


def _plain(text: str) -> JsonObject:
    return {"data": {"text/plain": text}, "metadata": {}}


def _short_list(paths: list[str]) -> str:
    return first_few([path[-120:] for path in paths], 5)


def _close_figures() -> None:
    """Closes the figures, since in a notebook each cell starts a new one. It runs in the session."""
    import sys

    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
