"""Stands in for a host function: sends its arguments, and fetches its result."""

from collections.abc import Callable, Iterator
from os import close
from typing import Any

from ...wire import messages as wire
from ...wire.blocking import exchange, receive, send
from ...wire.frames import FrameReader
from .questions import HostFunctionError, accepted, ask, new_question_socket


def host_function(name: str, doc: str, memory: int) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        line = new_question_socket()
        try:
            return _fetch(line, name, _send(line, name, {"args": list(args), "kwargs": kwargs}, memory))
        finally:
            close(line)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = doc
    return call


def _send(line: int, name: str, arguments: object, memory: int) -> wire.Returned:
    from ...wire.values import codec, stream  # only now, so that no sandbox's start waits for them

    try:
        encoded = codec.Encoded(arguments, memory)
    except (stream.CannotCross, stream.TooLarge) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}() runs on the host, which cannot be given that: {error}") from None
    pieces = encoded.pieces(wire.VALUE_PIECE)
    payload = next(pieces) if encoded.size <= wire.SMALL_ARGUMENTS else b""
    answer = accepted(exchange(line, wire.CallFunction(name=name, size=encoded.size, payload=payload)))
    while isinstance(answer, wire.PieceWanted):
        answer = accepted(exchange(line, wire.PutPiece(call=answer.call, payload=next(pieces))))
    assert isinstance(answer, wire.Returned)
    return answer


def _fetch(line: int, name: str, returned: wire.Returned) -> Any:
    from ...wire.values import codec, stream

    try:
        return codec.decode(_pieces(line, returned), returned.size)
    except stream.CannotCross as error:
        raise HostFunctionError(f"{name}() ran, but the sandbox cannot take its result: {error}") from None
    finally:
        if returned.size > wire.VALUE_PIECE:
            ask(wire.EndCall(call=returned.call))  # not on `line`, where pieces may still be on their way


def _pieces(line: int, returned: wire.Returned) -> Iterator[bytes]:
    """Asks for a few ahead, so that the host and the supervisor work while we do."""
    piece, reader = returned.payload, FrameReader()
    more, asked = (returned.size - 1) // wire.VALUE_PIECE, 0
    for received in range(more):
        while asked < min(more, received + wire.PIECES_AHEAD):
            send(line, wire.GetPiece(call=returned.call))
            asked += 1
        yield piece
        piece = accepted(receive(line, reader)).payload
    yield piece
