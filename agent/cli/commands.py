"""What a person can do in a chat: ask, and the commands that start with a slash."""

import dataclasses
import fnmatch
import glob
import itertools
import os
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rich.filesize import decimal

from sandbox.text import printable

from .arguments import LIMITS, parse_limit
from .changes import FileChange, changes, refuse_losses, shares_of, with_renames
from .display import PlainConsole, spelled_out
from .history import ChatHistory
from .report import CommandError, describe, has_terminal, note
from .workspace import Workspace

if TYPE_CHECKING:
    from sandbox.port import Port

    from .conversation import Conversation

HELP = """/add PATH        copy a file or folder into the sandbox (Tab completes)
/files           list the sandbox's files
/undo            take back the last turn: messages, variables and files
/retry           take back the last question, and ask it again
/branch NAME     go on under a new name, and leave this chat as it is
/diff [PATH]     show what changed against the files that were shared
/apply [PATH]    write those changes back, after a yes
/python CODE     run your own line in the session; also /shell COMMAND
/install NAME    add a library, and keep the variables
/net [HOST]      show the hosts that code may reach, or allow one more
/open PORT       show a server in the sandbox to your browser, until /close PORT
/limits [NAME N] show the limits, or change one
/export [FILE]   write the steps (.ipynb or .py), or the changes for git (.patch)
/reset           forget the conversation and the variables; files stay
exit             leave (also quit, 退出, 結束 or Ctrl-D)
Ctrl-C stops a step. Alt-Enter adds a line. Up and Ctrl-R search the history."""
NAMES = sorted({"/help", *re.findall(r"/[a-z]+", HELP)})
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class ChatCommands:
    """Carries out the lines that a person types in a chat."""

    def __init__(
        self, workspace: Workspace, conversation: "Conversation", history: ChatHistory, screen: PlainConsole
    ) -> None:
        self._workspace = workspace
        self._conversation = conversation
        self._history = history
        self._screen = screen
        self._record = history.record
        self._ports: dict[int, Port] = {}

    def run_line(self, line: str) -> bool:
        """Carries out one question or command, and returns whether it went well."""
        try:
            return self._follow(line)
        finally:
            for number in [number for number, port in self._ports.items() if port.closed]:
                del self._ports[number]
                note(f"port {number} has closed, as the session has moved to a new sandbox")

    def _follow(self, line: str) -> bool:
        if _is_question(line):
            return self._ask(line)
        match line.split(maxsplit=1):
            case ["/add", typed]:
                self.add(_paths(typed))
            case ["/python" | "/shell" as command, source]:
                tool: Literal["python", "terminal"] = "python" if command == "/python" else "terminal"
                with self._history.turn(line):
                    return self._conversation.run(tool, source, self._record.cells)
            case ["/install", typed]:
                self._install(shlex.split(typed))
            case ["/net", *typed]:
                if typed:
                    self._history.allow_hosts(shlex.split(typed[0]))
                self._say(self._workspace.box.describe_network())
            case ["/open", typed]:
                self._open(_port_number(typed))
            case ["/close", typed]:
                if not (port := self._ports.pop(_port_number(typed), None)):
                    raise CommandError(f"port {typed} is not open")
                port.close()
                self._say(f"Closed {port.url}.")
            case ["/undo"]:
                self._say(f"Took back: {self._history.undo()[:200]}")
            case ["/retry"]:
                return self._retry()
            case ["/branch", typed]:
                self._branch(typed)
            case ["/reset"]:
                self._history.reset()
                self._say("The conversation and the variables are forgotten. The files stay.")
            case ["/files"]:
                self._files()
            case ["/help"]:
                self._say(HELP)
            case ["/diff" | "/apply" | "/limits" | "/export" as command, *typed]:
                handlers: dict[str, Callable[[str], None]] = {
                    "/diff": self._diff,
                    "/apply": self._apply,
                    "/limits": self._limits,
                    "/export": self._export,
                }
                handlers[command]("".join(typed))
            case _:
                raise CommandError(f"cannot follow {line}; /help lists the commands and what each takes")
        return True

    def add(self, paths: list[Path]) -> None:
        with self._history.turn(f"/add {' '.join(map(str, paths))}"):
            box = self._workspace.box
            shares = shares_of(paths, box.limits.disk_mb, box.core.files.selection)
            refuse_losses(box, paths, shares, self._record.shares)
            names = box.add(*paths, replace=True)
            self._record.shares += shares
        self._say(f"Added {', '.join(names) or 'nothing'}.")

    def _ask(self, question: str, is_retry: bool = False) -> bool:
        with self._history.turn(question):
            return self._conversation.ask(question, self._record.cells, is_retry).complete

    def _retry(self) -> bool:
        record = self._record
        if not record.points:
            raise CommandError("there is no question to ask again")
        point = record.points[-1]
        if not _is_question(point.label):
            raise CommandError(f"the last turn was no question, but {point.label[:200]}; /undo takes it back")
        before = record.cells[point.cells :]
        self._say(f"Asking again: {self._history.undo()[:200]}")
        is_complete = self._ask(point.label, is_retry=True)
        if [cell.text for cell in record.cells[point.cells :]] == [cell.text for cell in before]:
            note("the steps and the answer are the same as before; for others, /undo and ask in other words")
        return is_complete

    def _branch(self, typed: str) -> None:
        old = self._record.name
        quoted = re.fullmatch(r"""(['"])(.*)\1""", typed)
        self._history.branch(quoted[2] if quoted else typed)
        self._say(f"This chat is now {self._record.name}.")
        self._say(f"The old one stays as it was: sandcell chat --resume {shlex.quote(old)}")

    def _install(self, packages: list[str]) -> None:
        from .libraries import outcome

        said = outcome(packages, self._workspace.box.install(*packages))
        self._conversation.tell(f"[sandcell] {said}")
        self._history.keep()
        self._say(said)

    def _open(self, number: int) -> None:
        if number not in self._ports:
            self._ports[number] = self._workspace.box.forward(number)
        self._say(f"The sandbox's port {number} is at {self._ports[number].url}")
        self._say(
            "Its pages are the model's code, and your browser has the network. Type no secret into them."
        )

    def _say(self, text: str) -> None:
        self._screen.print(printable(text))

    def _files(self) -> None:
        files = sorted(self._workspace.box.list_files().items())
        for path, size in files[:200]:
            self._say(f"{decimal(size):>10}  {path}")
        self._screen.print(f"{len(files):,} in all.", style="dim")

    def _changes(self, typed: str) -> list[FileChange]:
        mounts = [os.path.basename(path) for path in self._record.mounts]
        found = changes(self._workspace.box, self._record.shares, mounts)
        if self._history.report_losses():
            self._history.keep()
            found = changes(self._workspace.box, self._record.shares, mounts)
        if not typed:
            return found
        words = [typed] if any(_is_chosen(change.path, typed) for change in found) else shlex.split(typed)
        if unknown := [word for word in words if not any(_is_chosen(change.path, word) for change in found)]:
            raise CommandError(f"nothing named {unknown[0]} has changed; /diff shows what has")
        return [change for change in found if any(_is_chosen(change.path, word) for word in words)]

    def _show(self, found: list[FileChange]) -> None:
        for change, new_path in with_renames(found):
            title = f"renamed: {change.path} -> {new_path}" if new_path else f"{change.kind}: {change.path}"
            self._screen.print(spelled_out(title), style="bold")
            for style, lines in itertools.groupby(change.diff(), lambda line: _DIFF_STYLES.get(line[:1])):
                self._screen.print("\n".join(map(spelled_out, lines)), style=style)

    def _diff(self, typed: str) -> None:
        self._show(found := self._changes(typed))
        if not found:
            self._say("Nothing has changed.")

    def _apply(self, typed: str) -> None:
        ready = []
        for change in self._changes(typed):
            if conflict := change.conflict():
                note(f"not applying {change.path}: {conflict}")
            else:
                ready.append(change)
        if not ready:
            return self._say("There is nothing to apply.")
        if not has_terminal():
            raise CommandError("/apply needs a yes, and with no terminal to ask on the answer is no")
        from .approval import confirm

        self._show(ready)
        self._screen.print()
        for change in ready:  # The diffs may have scrolled out of sight.
            self._say(f"{'delete' if change.content is None else 'write':<6} {change.target}")
        if not confirm(f"Apply to {len(ready):,} of your files? [y]es, [N]o: "):
            return self._say("Nothing was applied.")
        applied = 0
        try:
            for change in ready:
                try:
                    change.apply()
                    applied += 1
                except OSError as error:
                    note(f"not applying {change.path}: {describe(error)}")
        finally:
            self._history.keep()
        self._say(f"Applied {applied:,} of {len(ready):,}.")

    def _limits(self, typed: str) -> None:
        words = typed.replace("=", " ").split()
        names = [word.lstrip("-").replace("-", "_") for word in words[::2]]
        if len(words) % 2 or not LIMITS.keys() >= set(names):
            raise CommandError(f"write /limits NAME N, where NAME is one of {', '.join(LIMITS)}")
        try:
            wanted: dict[str, Any] = {
                n: parse_limit(n, value) for n, value in zip(names, words[1::2], strict=True)
            }
        except ArgumentTypeError as error:
            raise CommandError(f"that limit {error}") from None
        if wanted:
            self._history.move(limits=dataclasses.replace(self._workspace.box.limits, **wanted))
        width = max(map(len, LIMITS)) + 1
        for name, meaning in LIMITS.items():
            self._say(f"{name:<{width}}{getattr(self._workspace.box.limits, name):>9,}  {meaning}")

    def _export(self, typed: str) -> None:
        from .export import export

        default = re.sub(r"[^\w-]", "_", self._record.name) + ".ipynb"
        path = Path(typed.strip("'\"") or default).expanduser()
        if path.suffix == ".patch":
            from .patches.series import export_patch

            found = self._changes("")  # first, as it brings the record's shares up to date
            return self._say(export_patch(self._workspace.box, self._record.shares, found, path))
        export(self._record, path, self._conversation.boundary(), self._workspace.box.core.options)
        self._say(f"Wrote {path}. It runs the steps in a sandbox like this one.")


def _is_question(line: str) -> bool:
    return not re.match(r"/[a-z]+(\s|$)", line)  # A question may begin with a path such as /tmp/a.


def _port_number(typed: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", typed := typed.strip()) or not 0 < int(typed) < 65536:
        raise CommandError(f"a port is a number from 1 to 65535, such as 8000, not {typed}")
    return int(typed)


def _is_chosen(path: str, word: str) -> bool:
    word = word.removeprefix("./").rstrip("/")
    return word in (".", path) or path.startswith(f"{word}/") or fnmatch.fnmatchcase(path, word)


def _paths(typed: str) -> list[Path]:
    """Reads the paths that were typed: as one name if that exists, or else as a shell would.

    Terminals quote a file that is dropped on them.
    """
    if os.path.exists(whole := os.path.expanduser(typed)):
        return [Path(whole)]
    try:
        words = (
            [os.path.expanduser(word) for word in shlex.split(typed)]
            if os.name == "posix"
            else [typed.strip('"')]
        )
    except ValueError:
        words = [whole]
    return [Path(path) for word in words for path in sorted(glob.glob(word)) or [word]]
