"""Stands in for a host function: sends its arguments, and fetches its result."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from os import close
from typing import Any

from ...wire import messages as wire
from ...wire.blocking import exchange, receive, send
from ...wire.frames import FrameReader
from .questions import HostFunctionError, accepted, new_question_socket


def host_function(name: str, doc: str, memory: int) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        line = new_question_socket()
        try:
            arguments = {"args": list(args), "kwargs": kwargs}
            answer = _send(line, name, arguments, memory, as_equals=False)
            if isinstance(answer, wire.Raised) and answer.lacks_library:
                answer = _send(line, name, arguments, memory, as_equals=True)
            returned = accepted(answer)
            assert isinstance(returned, wire.Returned)
            return _fetch(line, name, returned)
        finally:
            close(line)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = doc
    return call


@contextlib.contextmanager
def offered(builtins: dict[str, Any], docs: Mapping[str, str], memory: int) -> Iterator[None]:
    """Puts host functions among the builtins for one call, and then puts back whatever they hid."""
    hidden = {name: builtins[name] for name in docs if name in builtins}
    builtins.update({name: host_function(name, doc, memory) for name, doc in docs.items()})
    try:
        yield
    finally:
        for name in docs:
            builtins.pop(name, None)
        builtins.update(hidden)


def _send(line: int, name: str, arguments: object, memory: int, as_equals: bool) -> wire.Message:
    from ...wire.values import codec, stream  # only now, so that no sandbox's start waits for them

    try:
        encoded = codec.Encoded(arguments, memory, as_equals)
    except (stream.CannotCross, stream.TooLarge) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}() runs on the host, which cannot be given that: {error}") from None
    pieces = encoded.pieces(wire.VALUE_PIECE)
    payload = next(pieces) if encoded.size <= wire.SMALL_ARGUMENTS else b""
    answer = exchange(line, wire.CallFunction(name=name, size=encoded.size, payload=payload))
    while isinstance(answer, wire.PieceWanted):
        answer = exchange(line, wire.PutPiece(call=answer.call, payload=next(pieces)))
    return answer


def _fetch(line: int, name: str, returned: wire.Returned) -> Any:
    from ...wire.values import codec, stream

    try:
        return codec.decode(_pieces(line, returned), returned.size)
    except stream.CannotCross as error:
        raise HostFunctionError(f"{name}() ran, but the sandbox cannot take its result: {error}") from None
    finally:
        if returned.size > wire.VALUE_PIECE:
            _end(returned.call)


def _end(call: int) -> None:
    """Waits for no answer, since none comes after an interrupt."""
    line = new_question_socket()  # on the call's own, pieces may still be on their way
    try:
        send(line, wire.EndCall(call=call))
    finally:
        close(line)


def _pieces(line: int, returned: wire.Returned) -> Iterator[bytes]:
    """Asks for a few ahead, so that the host and the supervisor work while we do."""
    piece = returned.payload
    reader = FrameReader()
    more = (returned.size - 1) // wire.VALUE_PIECE
    asked = 0
    for received in range(more):
        while asked < min(more, received + wire.PIECES_AHEAD):
            send(line, wire.GetPiece(call=returned.call))
            asked += 1
        yield piece
        piece = accepted(receive(line, reader)).payload
    yield piece
