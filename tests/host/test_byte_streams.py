"""Streams that share the channel, opened by the host to servers that run in the sandbox."""

import errno
import hashlib
import os
import socket
import threading
import time
import types

import pytest
from support import need

from sandbox import Sandbox
from sandbox.guest.supervisor.loop import Loop
from sandbox.guest.supervisor.streams import GuestStreams
from sandbox.host.streams import Streams
from sandbox.wire import messages as wire
from sandbox.wire.frames import FrameError

SERVERS = """
import hashlib, socket, threading
def serve(handle):
    listener = socket.create_server(("127.0.0.1", 0))
    def answer(connection):
        with connection:
            try:
                handle(connection)
            except OSError:
                pass
    def accept():
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()
    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[1]
def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)
def digest(connection):
    connection.sendall(hashlib.sha256(connection.makefile("rb").read()).digest())
flooded = 0
def flood(connection):
    global flooded
    for _ in range(4096):
        connection.sendall(bytes(1 << 16))
        flooded += 1 << 16
print(serve(echo), serve(digest), serve(flood))
"""


def read_all(stream):
    return b"".join(iter(stream.recv, b""))


def test_streams_carry_bytes_between_and_during_calls_and_end_with_the_sandbox(box):
    streams = box.core.connection.channel.streams
    if box.backend == "restricted":  # its loopback is the host's
        with pytest.raises(OSError) as refusal:
            streams.open(wire.LocalPort(port=1))
        assert refusal.value.errno == errno.EOPNOTSUPP
        return
    echo, digest, flood = (wire.LocalPort(port=int(port)) for port in box.python(SERVERS).stdout.split())
    with pytest.raises(ConnectionRefusedError):
        streams.open(wire.LocalPort(port=1))

    data = os.urandom(3 * wire.STREAM_WINDOW + 5)
    with streams.open(digest) as stream:
        stream.sendall(data)
        stream.shutdown()
        assert read_all(stream) == hashlib.sha256(data).digest()

    unread, talk = streams.open(flood), streams.open(echo)
    # Both must be accepted first: an interrupted call during which a thread began is rolled back.
    talk.sendall(b"?")
    assert talk.recv() == b"?" and unread.wait_readable(30)
    heard = []
    listener = threading.Thread(target=lambda: heard.append(read_all(talk)))
    listener.start()

    def speak_and_stop(text):
        talk.sendall(data)
        talk.shutdown()
        listener.join()
        box.interrupt()

    result = box.python("import time; print(end='now'); time.sleep(60)", timeout=90, on_output=speak_and_stop)
    assert heard == [data]
    assert "interrupted" in result.observation.lower()
    assert 0 < int(box.python("flooded").value) < 64 << 20  # of 256 MB: windows, and the kernel's buffers

    box.close()
    with pytest.raises(ConnectionResetError):
        read_all(unread)


def test_bytes_wake_a_sandbox_that_was_stopped_for_being_idle():
    with Sandbox(need("bubblewrap")) as box:
        port = int(box.python(SERVERS).stdout.split()[0])
        with box.core.connection.channel.streams.open(wire.LocalPort(port=port)) as stream:
            time.sleep(1.2)  # if it is not stopped by then, the test only proves less
            stream.sendall(b"hello")
            assert stream.wait_readable(30) and stream.recv() == b"hello"


@pytest.mark.parametrize(
    "message",
    [
        wire.StreamData(stream=2, payload=bytes(wire.STREAM_WINDOW + 1)),
        wire.StreamCredit(stream=2, size=1),
        wire.OpenStream(stream=2, target=wire.LocalPort(port=1)),
        wire.OpenStream(stream=3, target=wire.LocalPort(port=1)),
    ],
    ids=["past the window", "unearned credit", "a number twice", "the other end's number"],
)
def test_a_peer_that_breaks_the_protocol_is_found_out(message):
    streams, done = Streams(lambda message: None), threading.Event()
    streams.serve(wire.LocalPort, lambda stream, target: done.wait(30))
    streams.hear(wire.OpenStream(stream=2, target=wire.LocalPort(port=1)))
    with pytest.raises(FrameError):
        streams.hear(message)
    done.set()


def test_a_stream_that_is_cut_before_its_last_bytes_are_passed_on_does_not_look_whole():
    """A rollback does this to the download of a job, which lives on to read it."""
    streams = GuestStreams(Loop(), types.SimpleNamespace(socket_families=[]), lambda message: None, int)
    stream = streams.open(wire.Dial(host="api.test", port=80), int)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader = socket.create_connection(listener.getsockname(), 30)
        ours = listener.accept()[0]
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    stream.attach_socket(ours)
    stream.hear(wire.StreamData(stream=stream.number, payload=bytes(wire.STREAM_WINDOW)))
    stream.hear(wire.StreamEnd(stream=stream.number))
    stream.close(errno.ECONNRESET)
    with reader, pytest.raises(ConnectionResetError):
        while reader.recv(1 << 16):
            pass
