"""`sandcell chat`: a prompt with history and a few commands, around one conversation."""

import glob
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.filesize import decimal

from sandbox import SandboxError
from sandbox.text import printable

from .display import Screen
from .report import CommandError, Terminated, describe, has_terminal, note
from .workspace import open_workspace

if TYPE_CHECKING:
    from .conversation import Conversation

GOODBYES = {"exit", "quit", "/exit", "/quit", "退出", "結束", "结束"}
HELP = """/add PATH   copy a file or folder into the sandbox (Tab completes)
/files      list the sandbox's files
/reset      forget the conversation and the variables; files stay
exit        leave (also quit, 退出, 結束 or Ctrl-D)
Ctrl-C stops a step. Alt-Enter adds a line. Up and Ctrl-R search the history."""


def chat(arguments: Namespace) -> int:
    screen = Screen(sys.stdout)
    failed = False
    with open_workspace(arguments) as workspace:
        from .conversation import Conversation  # Takes seconds, so mistakes in the flags come first.

        conversation = Conversation(arguments, workspace, screen, markdown=sys.stdout.isatty())
        for line in _typed_lines() if has_terminal() else _piped_lines():
            if line.lower() in GOODBYES:
                break
            try:
                if re.match(r"/[a-z]+( |$)", line):  # A question may begin with a path such as /tmp/a.
                    _obey(line, conversation, screen)
                elif line:
                    failed |= not conversation.ask(line).complete
            except KeyboardInterrupt as stop:
                if isinstance(stop, Terminated) or not has_terminal():
                    raise
                note("stopped")
            except (CommandError, SandboxError, OSError, ValueError) as error:
                if isinstance(error, BrokenPipeError) or workspace.box.closed:
                    raise
                failed = True
                note(f"error: {describe(error)}")
            workspace.save()
    # A person has seen each failure already. A script has only the status.
    return int(failed and not has_terminal())


def _obey(line: str, conversation: "Conversation", screen: Screen) -> None:
    workspace = conversation.workspace
    match line.split(maxsplit=1):
        case ["/add", typed]:
            screen.print(printable(f"Added {', '.join(workspace.box.add(*_paths(typed))) or 'nothing'}."))
        case ["/files"]:
            files = sorted(workspace.box.list_files().items())
            for path, size in files[:200]:
                screen.print(f"{decimal(size):>10}  {printable(path)}")
            screen.print(f"{len(files):,} in all.", style="dim")
        case ["/reset"]:
            conversation.reset()
            screen.print("The conversation and the variables are forgotten. The files stay.")
        case ["/help"]:
            screen.print(HELP)
        case _:
            raise CommandError(f"cannot follow {line}; the commands are /add PATH, /files, /reset and /help")


def _paths(typed: str) -> list[Path]:
    """A name as it is, or else as a shell reads it: terminals quote a file that is dropped on them."""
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


def _piped_lines() -> Iterator[str]:
    return (line.decode("utf-8-sig").strip() for line in sys.stdin.buffer)


def _typed_lines() -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    commands = {"/add": PathCompleter(expanduser=True), "/files": None, "/reset": None, "/help": None}
    session: PromptSession[str] = PromptSession(
        [("bold ansigreen", "\n> ")],
        history=_history(),
        completer=NestedCompleter.from_nested_dict(commands),
        complete_while_typing=False,
        reserve_space_for_menu=3,
        key_bindings=keys,
        output=create_output(sys.stderr),
    )
    note("ask a question. /help lists the commands, and exit leaves")
    while True:
        try:
            yield session.prompt().strip()
        except EOFError:
            return
        except KeyboardInterrupt as stop:
            if isinstance(stop, Terminated):
                raise
            note("type exit, or press Ctrl-D, to leave")


def _history() -> History:
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "sandcell/history")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except (OSError, RuntimeError):  # A home that is missing or read-only, as in many containers.
        return InMemoryHistory()
    return FileHistory(path)
