"""How a snippet asks the host: for a command's verdict, or for a host function's result."""

import _socket
from os import close, dup

from ...wire.blocking import exchange
from ...wire.messages import QUESTIONS_FD, Allowed, CheckCommand, Message, Raised, Refused
from ..linux import descriptors


class SandboxRefusal(Exception):
    """Something that the sandbox refuses. If one of these ends a snippet, its status is `denied`."""


class Denied(SandboxRefusal, PermissionError):
    """A refused command. It is a PermissionError, so that libraries which merely try a program carry on."""


class HostFunctionError(Exception):
    """A host function raised an exception, or was given wrong arguments."""


def checked(question: CheckCommand) -> Allowed:
    """Returns what to run in place of a command line or an argument list. Raises Denied."""
    answer = ask(question)
    assert isinstance(answer, Allowed)
    return answer


def new_question_socket() -> int:
    """Returns a new socket to the supervisor, so that threads and forks cannot mix their answers up."""
    return ask_for_descriptor(b"?")


def ask_for_descriptor(word: bytes) -> int:
    shared = _socket.socket(fileno=dup(QUESTIONS_FD))
    try:
        shared.setblocking(True)
        shared.send(word)
        _, fd = descriptors.receive(shared)
    finally:
        shared.close()
    if fd is None:
        raise EOFError("The supervisor did not answer.")
    return fd


def ask(question: Message) -> Message:
    """Asks one question on a socket of its own. Raises as `accepted` does."""
    line = new_question_socket()
    try:
        return accepted(exchange(line, question))
    finally:
        close(line)


def accepted(answer: Message) -> Message:
    """Returns the answer, unless it is a no. Raises Denied, HostFunctionError or SystemExit."""
    if isinstance(answer, Refused):
        raise Denied(answer.reason)
    if isinstance(answer, Raised):
        raise SystemExit if answer.stops_the_snippet else HostFunctionError(answer.error)
    return answer
