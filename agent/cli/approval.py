"""Asks the person at the terminal whether one input may run."""

import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.output import create_output

from sandbox import Approval
from sandbox.text import printable

from .display import PlainConsole, is_invisible

_YES = ("y", "yes", "是")


def ask_user(request: Approval) -> bool | str:
    """Asks for approval, and returns yes, no or the edited input. Keys typed earlier do not count."""
    screen = PlainConsole(sys.stderr)
    screen.code(request.tool, request.input, f"{request.tool} needs your approval")
    screen.print(printable(request.reason), style="yellow")
    if hidden := sum(map(is_invisible, request.input)):
        screen.print(f"It holds {hidden} invisible characters, shown above as escapes.", style="bold red")
    # The size tells of a beginning that has scrolled out of sight.
    question = f"Run these {len(request.input):,} characters? [y]es, [N]o, [e]dit: "
    _discard_typed_keys()
    try:
        while True:
            reply = _session().prompt(question).strip().lower()
            if reply in _YES:
                return True
            if reply in ("", "n", "no", "否"):
                return False
            if reply in ("e", "edit"):
                screen.print("Enter adds a line. Esc, then Enter, runs it. Empty means no.", style="dim")
                edited = _session().prompt("", default=request.input, multiline=True)
                return edited if edited.strip() else False
    except EOFError:
        return False


def ask_to_install(request: Approval) -> bool:
    screen = PlainConsole(sys.stderr)
    screen.print(printable(f"The model asks for a library: {request.input}"), style="bold")
    screen.print(printable(request.reason), style="yellow")
    return confirm("Install? [y]es, [N]o: ")


def confirm(question: str) -> bool:
    _discard_typed_keys()
    try:
        return _session().prompt(question).strip().lower() in _YES
    except EOFError:
        return False


def _session() -> PromptSession[str]:
    return PromptSession(output=create_output(sys.stderr))


def _discard_typed_keys() -> None:
    clear_typeahead(create_input())
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
