"""`sandcell chat`: a prompt with history and a few commands, around one conversation."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from sandbox import SandboxError
from sandbox.host.sharing import Selection, as_paths

from ..folders import state_folder
from .changes import shares_of
from .commands import NAMES, ChatCommands
from .display import PlainConsole
from .history import ChatHistory, open_chat, restore_options
from .loading import loading_model
from .report import CommandError, Terminated, describe, has_terminal, note
from .workspace import Workspace, open_workspace

GOODBYES = {"exit", "quit", "/exit", "/quit", "退出", "結束", "结束"}


def chat(arguments: Namespace) -> int:
    screen = PlainConsole(sys.stdout)
    with open_chat(arguments) as (record, held):
        restore_options(arguments, record)
        more_files = []
        if is_resumed := bool(record.state):  # Its own files come first.
            more_files = arguments.file
            arguments.file = []
        shared = [record.project, *arguments.file] if record.project and not is_resumed else arguments.file
        record.shares += shares_of(shared, arguments.disk_mb, Selection(record.exclude, record.project))
        with loading_model(arguments) as wait_for_model, open_workspace(arguments) as workspace:
            model = wait_for_model()
            from .conversation import Conversation

            conversation = Conversation(arguments, model, workspace, screen, markdown=sys.stdout.isatty())
            history = ChatHistory(record, held, workspace, conversation)
            commands = ChatCommands(workspace, conversation, history, screen)
            try:
                history.begin()
                if is_resumed:
                    note(f"resumed {record.name}")
                if more_files:
                    commands.add(as_paths(more_files))
                lines = _typed_lines(keep=not arguments.no_save) if has_terminal() else _piped_lines()
                status = _run_lines(lines, commands, workspace)
                if has_terminal() and not _is_kept(history):
                    note("the chat is still open. Make room and leave again, or leave again to give that up")
                    _run_lines(_typed_lines(keep=True), commands, workspace)
            finally:
                is_kept = _is_kept(history)
                history.close()
                if held and has_terminal() and held.read_record():
                    note(f"to go on later: sandcell chat --resume {shlex.quote(record.name)}")
            return status if is_kept else 1


def _is_kept(history: ChatHistory) -> bool:
    try:
        history.flush()
    except SandboxError as error:
        note(f"the chat's latest turn is not kept: {describe(error)}")
        return False
    return True


def _run_lines(lines: Iterator[str], commands: ChatCommands, workspace: Workspace) -> int:
    failed = False
    for line in filter(None, lines):
        if line.lower() in GOODBYES:
            break
        try:
            failed |= not commands.run_line(line)
        except KeyboardInterrupt as stop:
            if isinstance(stop, Terminated) or not has_terminal():
                raise
            note("stopped")
        except (CommandError, SandboxError, OSError, ValueError) as error:
            if isinstance(error, BrokenPipeError) or workspace.box.closed:
                raise
            failed = True
            note(f"error: {describe(error)}")
    # A person has seen each failure already. A script has only the status.
    return int(failed and not has_terminal())


def _piped_lines() -> Iterator[str]:
    return (line.decode("utf-8-sig").strip() for line in sys.stdin.buffer)


def _typed_lines(keep: bool) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    commands = dict.fromkeys(NAMES) | {"/add": PathCompleter(expanduser=True)}
    session: PromptSession[str] = PromptSession(
        [("bold ansigreen", "\n> ")],
        history=_typing_history() if keep else InMemoryHistory(),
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


def _typing_history() -> FileHistory | InMemoryHistory:
    try:
        path = state_folder() / "history"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except (OSError, RuntimeError):  # A home that is missing or read-only, as in many containers.
        return InMemoryHistory()
    return FileHistory(path)
