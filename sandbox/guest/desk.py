"""How a snippet asks the host: for a command's verdict, or for a host function's result."""

import _socket
import os

from .children import receive_fd
from .frames import FrameReader, Message, encode

LINK_FD, DESK_FD, ORDERS_FD = 3, 4, 5  # in the order that the session passes them


class Refusal(Exception):
    """If one of these ends a snippet, its status is `denied`."""


class Denied(Refusal, PermissionError):
    """A PermissionError, so that libraries which merely try a program carry on without it."""


class HostFunctionError(Exception):
    """A host function raised an exception, or was given wrong arguments."""


def send(fd: int, message: Message) -> None:
    data = memoryview(encode(message))
    while data:
        data = data[os.write(fd, data) :]


def receive(fd: int, reader: FrameReader) -> Message:
    while (message := reader.pop()) is None:
        if not (data := os.read(fd, 1 << 16)):
            raise EOFError("The supervisor did not answer.")
        reader.feed(data)
    return message


def ask(question: Message) -> Message:
    """Works from any thread or forked worker. Raises Denied or HostFunctionError."""
    desk = _socket.socket(fileno=os.dup(DESK_FD))
    try:
        desk.setblocking(True)
        desk.send(b"?")
        fd = receive_fd(desk)
    finally:
        desk.close()
    if fd is None:
        raise EOFError("The supervisor did not answer.")
    try:
        send(fd, question)
        answer = receive(fd, FrameReader())
    finally:
        os.close(fd)
    if "refusal" in answer:
        raise Denied(answer["refusal"])
    if "error" in answer:
        raise HostFunctionError(answer["error"])
    return answer
