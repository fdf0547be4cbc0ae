"""Notes, errors and JSON for the user, as plain text that a terminal cannot obey."""

import contextlib
import json
import sys
from collections import Counter

from sandbox import SandboxError
from sandbox.host.observation import LIVE_CUT
from sandbox.text import printable

CANNOT_RUN = 125  # As for `docker run` and `timeout`: our own failure, not the input's.


class CommandError(Exception):
    """The command cannot go on. The message names the remedy."""


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM or SIGHUP. It stops the running step as Ctrl-C does, and also ends a chat."""

    def __init__(self, number: int) -> None:
        self.number = number


def note(message: str) -> None:
    """Prints one line on standard error. A closed stream is ignored, so that a clean-up can go on."""
    line = " ".join(part.strip() for part in printable(message).split("\n"))
    with contextlib.suppress(OSError):
        print(f"sandcell: {line}", file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, CommandError | SandboxError | OSError | ValueError | ImportError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error} (SANDCELL_DEBUG=1 shows the traceback)"


def print_json(value: object) -> None:
    """Prints JSON in which every script stays legible and control characters are escaped."""
    text = json.dumps(value, ensure_ascii=sys.stdout.encoding.lower() != "utf-8")
    print("".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text), flush=True)


def has_terminal() -> bool:
    """Says whether a person can both see a question and answer it."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def unseen_lines(text: str, cut: int | None, shown: str) -> list[str]:
    """Returns the lines of a finished call's text that its live output has not shown already.

    `cut` is where the text's line about a gap starts, if it has one.
    """
    head, tail = (printable(part).removesuffix("\n") for part in (text[:cut], text[cut:] if cut else ""))
    shown = shown.replace(LIVE_CUT, "")
    spare = Counter(shown.removesuffix("\n").split("\n") if shown else ())
    whole_lines = head.split("\n") if text else []
    ending = tail.split("\n") if tail else []
    if shown and ending[1:] and whole_lines[-1] in shown and ending[1] in shown:
        # The gap is in what was printed, whose end has been shown too. The lines beside it are only parts.
        whole_lines = whole_lines[:-1] + ending[2:]
        ending = []
    lines = []
    for line in whole_lines:
        spare[line] -= 1
        if spare[line] < 0:
            lines.append(line)
    return lines + ending
