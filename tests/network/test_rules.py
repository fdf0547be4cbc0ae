"""What the gateway looks up and dials. No sandbox runs here, and the dialler only records."""

import base64
import errno
import json
import socket
import threading
import types

import pytest

from sandbox import Limits
from sandbox.host.audit import AuditLog
from sandbox.host.streams import Streams
from sandbox.network import hosts
from sandbox.network.gateway import Gateway
from sandbox.wire import messages as wire

PUBLIC = "93.184.216.34"


def ask(gateway, host, port):
    """Opens a stream to the gateway, as a guest would."""
    guest = Streams(lambda message: own.hear(message), first_number=2)
    own = Streams(guest.hear)
    gateway.serve(types.SimpleNamespace(streams=own), "test")
    return guest.open(wire.Dial(host=host, port=port))


def attempt(listed, host, port=443, audit=None):
    """Returns the note on a connection that the recording dialler, if nothing else, makes fail."""
    gateway = (
        listed if isinstance(listed, Gateway) else Gateway(listed, {}, Limits(), audit or AuditLog(None))
    )
    with pytest.raises(OSError):
        ask(gateway, host, port).recv()
    (note,) = gateway.end_call()
    return note


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch):
    monkeypatch.setattr("sandbox.network.certificates.trusted_by_host", str)


@pytest.mark.parametrize(
    "host",
    [
        *["evil.test", "api.test.evil.test", "xapi.test", "wild.test", "xwild.test", "secret-data.evil.test"],
        *["api.test\0.evil.test", "evil.test\0.wild.test", "a\r\nHost: b.wild.test", "a b.wild.test", "api.test..", ".wild.test"],
        *["*.wild.test", "\u212a.wild.test", "evil.test/.wild.test", "a@b.wild.test", "a" * 64 + ".wild.test", ""],
        *["127.1", "0x7f.0.0.1", "2130706433", "0177.0.0.1", "fe80::1%eth0", "::1%.wild.test", PUBLIC, "localhost"],
    ],
)  # fmt: skip
def test_a_host_that_is_not_listed_is_never_looked_up(world, host):
    note = attempt(["api.test", "*.wild.test"], host)
    assert "was refused" in note and note.isprintable()
    assert world.looked_up == world.dialled == []


def test_an_empty_list_is_shut_and_an_entry_with_no_port_means_80_and_443(world):
    world.names["api.test"] = [PUBLIC]
    for listed, port in [
        ([], 443),
        (["api.test"], 22),
        (["api.test:8443"], 443),
        (["api.test"], 443 + 65536),
    ]:
        assert "was refused" in attempt(listed, "api.test", port)
    assert world.looked_up == []
    attempt(["API.test."], "api.test", 80)
    attempt(["api.test"], "Api.Test.", 443)
    assert world.dialled == [(PUBLIC, 80), (PUBLIC, 443)] and world.looked_up == ["api.test"] * 2


PRIVATE = "127.0.0.1 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 ::1 fc00::1 fec0::1 ::ffff:10.0.0.1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::"
LINK_LOCAL = "169.254.169.254 fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe:: fd00:ec2::254 100.100.100.200 168.63.129.16"
NOWHERE = "0.0.0.0 0.1.2.3 :: 224.0.0.1 255.255.255.255 ff02::1 ::a00:1 64:ff9b:1::a00:1 2001:0:a00:1::1 ::ffff:0.0.0.0"


@pytest.mark.parametrize("address", f"{PRIVATE} {LINK_LOCAL} {NOWHERE}".split())
def test_which_entries_may_lead_to_an_address_that_is_not_public(world, address):
    world.names["a.wild.test"] = [address]
    for entry in ("a.wild.test", "*.wild.test", "*.wild.test:443"):
        assert "was refused" in attempt([entry], "a.wild.test")
    assert world.dialled == []
    attempt(["a.wild.test:443"], "a.wild.test")
    assert len(world.dialled) == (address in PRIVATE.split())
    literal = hosts.joined(address, 443)
    if address in NOWHERE.split():
        with pytest.raises(ValueError, match="cannot be listed"):
            hosts.parse_list([literal])
    else:
        world.dialled.clear()
        attempt([literal], address)
        assert world.dialled == [(hosts.plain(address), 443)]


def test_a_name_is_resolved_once_and_only_its_checked_addresses_are_dialled(world):
    world.names["api.test"] = ["10.0.0.1", PUBLIC, "169.254.169.254", "2606:2800:220:1::1"]
    world.before_dial = lambda: world.names.update({"api.test": ["127.0.0.1"]})
    attempt(["api.test"], "api.test")
    assert world.looked_up == ["api.test"] and world.dialled == [(PUBLIC, 443), ("2606:2800:220:1::1", 443)]


@pytest.mark.parametrize(
    "entry",
    ["", "*", "*.", "a.*.test", "https://api.test", "api.test/v1", "me:hunter2@api.test", "api.test:0", "api.test:65536", "api.test:x",
     "a.test,b.test", "127.1:80", "0x7f000001:80", "*.10.0.0.1", "[fe80::1%eth0]:80", "a.test\n", "localhost", "10.0.0.1", "bücher.test"],
)  # fmt: skip
def test_a_mistaken_entry_is_a_clear_error(entry):
    with pytest.raises(ValueError, match=r"cannot be listed|needs its port") as error:
        hosts.parse_list([entry])
    assert "hunter2" not in str(error.value)


def test_a_client_cannot_make_a_servers_entry_lead_to_a_private_address(world):
    world.names["a.wild.test"] = world.names["api.test"] = ["10.0.0.1"]
    gateway = Gateway(["*.wild.test", "api.test", "other.test"], {}, Limits(), AuditLog(None))
    gateway.hold_to(["a.wild.test:443", "api.test:443", "*.test", "other.test:22"], None)
    for host in ("a.wild.test", "api.test", "other.test"):
        assert "was refused" in attempt(gateway, host)
    assert world.dialled == [] and "other.test" not in world.looked_up


@pytest.mark.parametrize("wanted", ["inner.wild.test", "inner.wild.test:443"])
def test_a_client_cannot_have_a_servers_proxy_look_up_a_name_under_a_wildcard(world, monkeypatch, wanted):
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128")
    gateway = Gateway(["*.wild.test", "api.test"], {}, Limits(), AuditLog(None))
    gateway.hold_to([wanted, "api.test"], None)
    assert "not found" in attempt(gateway, "inner.wild.test") and world.dialled == []
    attempt(gateway, "api.test")
    assert world.dialled == [("proxy.test", 3128)]


def test_a_servers_sandboxes_share_its_places_for_connections(world):
    gateway = Gateway(["api.test"], {}, Limits(), AuditLog(None))
    gateway.hold_to(None, threading.Semaphore(0))
    assert "the server has all the connections" in attempt(gateway, "api.test") and world.looked_up == []


def test_nothing_is_dialled_that_cannot_be_logged_and_refusals_cannot_fill_the_log(world, tmp_path):
    gateway = Gateway(["api.test"], {}, Limits(), AuditLog(log := tmp_path / "log"))
    for number in range(110):
        with pytest.raises(OSError) as refusal:
            ask(gateway, f"{number}.evil.test", 443)
        assert refusal.value.errno == errno.EACCES
    assert [json.loads(line)["status"] for line in log.read_text().splitlines()] == ["denied"] * 100
    assert len(gateway.end_call()) == 5
    log.unlink()
    log.mkdir()
    assert "audit log" in attempt(gateway, "api.test") and world.looked_up == []


def test_the_hosts_proxy_is_used(world, monkeypatch):
    def through_proxy(host, port, sent, reply):
        stream = ask(gateway, host, port)
        with proxy.accept()[0] as connection, connection.makefile("rb") as lines:
            stream.sendall(sent)
            head = b"".join(iter(lines.readline, b"\r\n")).decode()
            connection.sendall(reply)
        return head, b"".join(iter(stream.recv, b""))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(30)
        world.listeners["proxy.test", 3128] = proxy.getsockname()[1]
        world.names |= dict.fromkeys(["a.wild.test", "near.test"], (PUBLIC,)) | {"b.wild.test": ["10.0.0.1"]}
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, "http://me:p%40ss@proxy.test:3128")
        monkeypatch.setenv("no_proxy", "near.test")
        gateway = Gateway(["api.test", "near.test", "*.wild.test"], {}, Limits(), AuditLog(None))

        head, heard = through_proxy("api.test", 443, b"", b"HTTP/1.1 200 OK\r\n\r\nhello")
        assert head.startswith("CONNECT api.test:443 ") and base64.b64encode(b"me:p@ss").decode() in head
        assert heard == b"hello"
        head, _ = through_proxy("a.wild.test", 443, b"", b"HTTP/1.1 200 OK\r\n\r\n")
        assert head.startswith(f"CONNECT {PUBLIC}:443 ")  # the address that was checked
        request = b"GET /a HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n"
        head, heard = through_proxy(
            "api.test", 80, request, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
        )
        assert head.startswith("GET http://api.test:80/a ") and heard.endswith(b"\r\n\r\nok")

        world.dialled.clear()
        assert "was refused" in attempt(gateway, "b.wild.test")
        attempt(gateway, "near.test")
        assert world.dialled == [(PUBLIC, 443)]
