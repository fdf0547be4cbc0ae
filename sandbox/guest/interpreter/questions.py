"""How a snippet asks the host: for a command's verdict, or for a host function's result."""

import _socket
from collections.abc import Callable
from os import close, dup
from typing import Any

from ...wire import jsontext
from ...wire.blocking import exchange
from ...wire.messages import QUESTIONS_FD, Allowed, CallFunction, CheckCommand, Raised, Refused, Returned
from ..linux import descriptors


def _plain(value: object) -> object:
    from ...wire.arrays import plain

    return plain(value)


_to_json = jsontext.writer(_plain, allow_nan=False)


class Forbidden(Exception):
    """Something that the sandbox refuses. If one of these ends a snippet, its status is `denied`."""


class Denied(Forbidden, PermissionError):
    """A refused command. It is a PermissionError, so that libraries which merely try a program carry on."""


class HostFunctionError(Exception):
    """A host function raised an exception, or was given wrong arguments."""


def checked(question: CheckCommand) -> Allowed:
    """Returns what to run in place of a command line or an argument list. Raises Denied."""
    answer = _ask(question)
    assert isinstance(answer, Allowed)
    return answer


def host_function(name: str, doc: str) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        try:
            arguments = _to_json({"args": args, "kwargs": kwargs})
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"{name}() runs on the host and takes only JSON values: {error}") from None
        answer = _ask(CallFunction(name=name, arguments=arguments))
        assert isinstance(answer, Returned)
        return jsontext.read(answer.value)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = doc
    return call


def new_question_socket() -> int:
    """Returns a new socket to the supervisor, so that threads and forks cannot mix their answers up."""
    shared = _socket.socket(fileno=dup(QUESTIONS_FD))
    try:
        shared.setblocking(True)
        shared.send(b"?")
        _, fd = descriptors.receive(shared)
    finally:
        shared.close()
    if fd is None:
        raise EOFError("The supervisor did not answer.")
    return fd


def _ask(question: CheckCommand | CallFunction) -> Allowed | Returned:
    line = new_question_socket()
    try:
        answer = exchange(line, question)
    finally:
        close(line)
    match answer:
        case Allowed() | Returned():
            return answer
        case Refused(reason=reason):
            raise Denied(reason)
        case Raised(error=error):
            raise HostFunctionError(error)
    raise EOFError("The supervisor did not answer.")
