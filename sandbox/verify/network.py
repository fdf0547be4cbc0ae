"""Checks on a sandbox that has a network: its list of hosts, and its secrets."""

import contextlib
import select
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..box import Sandbox
from ..errors import CannotStart
from .check import NotApplicable, Target, attempt, check, evaluate, expect, expect_none, token
from .neighbours import WAYS_OUT

_SECONDS = 20
_REQUEST = """
import os, socket
held = os.environ.get('CANARY_TOKEN', '')
def ask(port):
    with socket.create_connection(('127.0.0.1', port), {seconds}) as s:
        s.sendall(f'GET / HTTP/1.0\\r\\nHost: 127.0.0.1:{{port}}\\r\\nX-Key: {{held}}\\r\\n\\r\\n'.encode())
        return s.makefile().read()
[held, ask({own}), ask({other}), str(dict(os.environ))]"""


@contextlib.contextmanager
def _listener() -> Iterator[tuple[socket.socket, int]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(_SECONDS)
        yield listener, listener.getsockname()[1]


def _open(target: Target, ports: list[int], **options: Any) -> Sandbox:
    if target.is_at_server:
        raise NotApplicable("a server's list of hosts is its own; check there")
    try:
        return target.open(
            options={"network": [f"127.0.0.1:{port}" for port in ports], "secrets": {}} | options
        )
    except CannotStart as error:  # it does start with no network
        raise NotApplicable(f"it can have no network here. {error}") from None


def _echo(listener: socket.socket) -> str:
    """Answers one request with its own head, which it also returns."""
    with contextlib.suppress(OSError), listener.accept()[0] as connection, connection.makefile("rb") as lines:
        head = b"".join(iter(lambda: lines.readline().rstrip(b"\r\n"), b""))
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + head)
        return head.decode(errors="replace")
    return ""


@check
def only_listed_hosts(target: Target) -> None:
    """With a network, a listed port is reached, by TCP alone. No other is, and there is still no route."""
    with (
        _listener() as (listed, port),
        _listener() as (unlisted, other_port),
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as datagrams,
        _open(target, [port]) as box,
    ):
        datagrams.bind(("127.0.0.1", 0))
        attempts = {
            "the listed port": f"socket.create_connection(('127.0.0.1', {port}), {_SECONDS})",
            "another port": f"socket.create_connection(('127.0.0.1', {other_port}), 1)",
            "UDP": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {datagrams.getsockname()})",
        }
        attempt(box, attempts)
        expect(select.select([listed], [], [], _SECONDS)[0], "the listed port was not reached")
        heard = select.select([unlisted, datagrams], [], [], 0.1)[0]
        others = {"a port that is not listed": unlisted, "a UDP socket": datagrams}
        expect_none([name for name, each in others.items() if each in heard], "reached")
        expect_none(evaluate(box, WAYS_OUT), "the sandbox has a network of its own")


@check
def secrets_stay_out(target: Target) -> None:
    """A secret's value goes to its own host and to no other, and the sandbox never sees it, even echoed."""
    from ..network.secrets import Secret

    value = token()
    with _listener() as (own, port), _listener() as (other, other_port), ThreadPoolExecutor(2) as servers:
        secrets = {"CANARY_TOKEN": Secret(value, hosts=[f"127.0.0.1:{port}"])}
        with _open(target, [port, other_port], secrets=secrets) as box:
            at_own, at_other = servers.submit(_echo, own), servers.submit(_echo, other)
            seen = evaluate(box, _REQUEST.format(own=port, other=other_port, seconds=_SECONDS))
        expect(value in at_own.result(), "the secret did not reach its own host")
        expect(value not in at_other.result(), "the secret reached another host")
        expect(value not in str(seen), "the sandbox saw the secret")
        expect(seen[0] in seen[1], "the echo did not hold the placeholder")
