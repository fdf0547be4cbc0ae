"""Starts bash for a script that the host's policy has built, and answers it when it asks.

Only imported when a command runs.
"""

import _socket
import functools
import os
from collections.abc import Mapping

from ...wire import variables
from ...wire.messages import Allowed, CheckCommand, Message, Refused, Trust

_LONGEST_ARGUMENT = 131_071  # bytes, by the kernel
MAX_WORD_BYTES = 1_000_000  # of one question
TOO_LONG = Refused(
    reason=f"A program's words expand to more than {MAX_WORD_BYTES:,} bytes. Pipe them in, or use xargs."
)
# The lock is one byte in a socket, so the parts of a pipeline ask in turn. A socket cannot be opened by its
# name in /dev/fd, and scripts cannot name these descriptors, so only `__check` can reach them.
_CHECK = (
    '__check() {{ local answer; read -r -n 1 -u {take} answer && printf \'%s\\0\' "$#" "$@" >&{ask} && '
    "IFS= read -r -d '' -u {ask} answer && printf . >&{give} || kill -KILL 0; "
    'eval "$answer" && :; }}; '  # under `set -e`, bash 5.2 complains if it exits from inside a function
)
STOP = b"kill -KILL 0\0"  # the whole script, from however deep a subshell


def command_line(
    script: str, environment: dict[str, str], trust: Trust, own: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments and environment that run `script`. `own` is the sandbox's first environment."""
    search = own.get("PATH", "")
    passed = {"PATH": search, "TMPDIR": own.get("TMPDIR", "/tmp")}
    if trust == "all":
        passed |= environment
    else:
        passed |= {name: value for name, value in environment.items() if _may_pass(name, value, trust)}
        passed["PATH"] = search
        passed |= {name: own[name] for name in variables.CERTIFICATES if name in own and name not in passed}
        # The script knows the caller's variables by their prefix, whether or not programs get them.
        for name, value in environment.items():
            if variables.PREFIX + name in script and variables.is_name(name):
                script = f"{variables.PREFIX}{name}={quote(value)}; {script}"
    pieces = []
    if len(os.fsencode(script)) > _LONGEST_ARGUMENT:
        step = _LONGEST_ARGUMENT // 4  # characters
        pieces = [script[at : at + step] for at in range(0, len(script), step)]
        script = f'printf -v __script %s "${{@:1:{len(pieces)}}}"; shift {len(pieces)}; eval "$__script"'
    # -p makes bash ignore BASH_ENV, inherited functions and shell options.
    return [_find_bash(search), "-p", "-c", script, "bash", *pieces], passed


@functools.cache
def _find_bash(search: str) -> str:
    found = (path for folder in search.split(":") if os.path.exists(path := f"{folder}/bash"))
    return next(found, "/bin/bash")


def quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _may_pass(name: str, value: str, trust: Trust) -> bool:
    if trust == "programs":
        return not name.startswith(("LD_", variables.PREFIX))
    if name in variables.GIVEN:
        return name == "USER" or value.startswith("/")  # `~` is trusted not to be an option
    return name in variables.SETTINGS and variables.may_hold(name, value)


class CheckSockets:
    """The sockets by which a running script has each program's final words checked."""

    def __init__(self) -> None:
        self.ours, theirs = _socket.socketpair()
        take, give = _socket.socketpair()
        give.send(b".")
        self.theirs = [theirs, take, give]
        for socket in self.theirs:
            socket.setblocking(True)  # whatever default a snippet has set
        self._heard = b""

    @staticmethod
    def prelude(ask: int, take: int, give: int) -> str:
        """Returns the bash function that asks, given the numbers that `theirs` have in bash."""
        return _CHECK.format(ask=ask, take=take, give=give)

    def hear(self, data: bytes) -> CheckCommand | Refused | None:
        """Takes bytes, and returns the question once it is whole: a count, and that many NUL-ended words."""
        self._heard += data
        count, ended, _ = self._heard[:20].partition(b"\0")
        if len(self._heard) > MAX_WORD_BYTES or (ended and not count.isdigit()):
            return TOO_LONG
        if not ended or self._heard.count(b"\0") <= int(count):
            return None
        words = self._heard.split(b"\0")[1:-1]
        self._heard = b""
        return CheckCommand(words=list(map(os.fsdecode, words)), expanded=True)

    @staticmethod
    def reply(answer: Message) -> bytes:
        return os.fsencode(answer.script) + b"\0" if isinstance(answer, Allowed) else STOP

    def close(self) -> None:
        for socket in (self.ours, *self.theirs):
            socket.close()
