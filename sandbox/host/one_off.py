"""A command that runs apart from the terminal, for `Sandbox.run`.

Its folder and its variables are written into its text. So the policy, a person, the audit log and a server
see them as they see any `cd` and `export`, and they can do nothing that those cannot.
"""

import posixpath
import shlex
from collections.abc import Mapping, Sequence

from ..result import Completed, Result
from ..wire import variables
from ..wire.messages import CallEnded
from .tree import from_workspace

_OR_STOP = " || exit 126; "  # on one line, so that bash's line numbers stay the command's
_KEYWORDS = "case coproc do done elif else esac fi for function if in select then time until while"


def text_of(command: str | Sequence[str], cwd: str | None, env: Mapping[str, str], workspace: str) -> str:
    """Returns the bash text that runs the command. Raises TypeError or ValueError."""
    text = ""
    if cwd is not None:
        folder = posixpath.join(".", from_workspace(cwd, workspace))  # a bare `-` means more to `cd`
        text += f"cd -- {shlex.quote(folder)}{_OR_STOP}"
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env takes text for names and values, and {name!r} has {type(value).__name__}.")
        if not variables.is_name(name):
            raise ValueError(f"{name!r} is not a variable's name, which has letters, digits and underscores.")
        text += f"export {name}={shlex.quote(value)}{_OR_STOP}"
    return text + (command if isinstance(command, str) else _joined(command))


def _joined(words: Sequence[str]) -> str:
    if not isinstance(words, Sequence) or not all(isinstance(word, str) for word in words):
        raise TypeError("The command must be text, or a list of words that are text.")
    if not words:
        raise ValueError("The command has no words.")
    program, *arguments = map(shlex.quote, words)
    if program == words[0] and ("=" in program or program in _KEYWORDS.split()):  # bash would not run it
        program = f"'{program}'"
    return " ".join([program, *arguments])


def completed(result: Result, ended: CallEnded | None) -> Completed:
    """Adds the output in the guest's report to a call's result. A refused call has no report."""
    ended = ended or CallEnded()
    return Completed(
        status=result.status,
        state=result.state,
        exit_code=result.exit_code,
        stdout=ended.payload[: ended.stdout_bytes],
        stderr=ended.payload[ended.stdout_bytes :],
        is_cut=bool(ended.stop and ended.stop.cause == "output"),
        error=result.error,
        notes=result.notes,
    )
