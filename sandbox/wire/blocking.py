"""Sends and receives whole messages over a blocking descriptor."""

from os import read, write  # by name, as a snippet may rebind those of `os`

from .frames import FrameReader, head_of
from .messages import Message


def send(fd: int, message: Message) -> None:
    for part in head_of(message), message.payload:
        data = memoryview(part)
        while data:
            data = data[write(fd, data) :]


def exchange(fd: int, message: Message) -> Message:
    send(fd, message)
    return receive(fd, FrameReader())


def receive(fd: int, reader: FrameReader) -> Message:
    while (message := reader.pop()) is None:
        if not (data := read(fd, reader.wanted)):
            raise EOFError("The supervisor did not answer.")
        reader.feed(data)
    return message
