"""Ordinary code in a real sandbox, against listeners on this machine's loopback."""

import json
import socket
import subprocess
import sys
import threading

import pytest
from support import need

from sandbox import Limits, Policy, Pool, Sandbox, Secret
from sandbox.backends import NAMES

GET = "import socket, urllib.request\ndef get(url): return urllib.request.urlopen(url).read()\n"


def value(box, code, **options):
    result = box.python(code, **options)
    assert result.ok, result.observation
    return eval(result.value or "None")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def has_ended(connection):
    connection.settimeout(30)
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("name", NAMES)
def test_listed_hosts_are_reached_and_nothing_else(name, world, web, secure_web, listener, tmp_path):
    port = listener.getsockname()[1]
    world.add("api.test", 443, secure_web.port)
    world.add("a.wild.test", 80, web.port)
    world.add("db.test", 25, port, address="10.1.2.3")
    world.listeners["127.0.0.1", web.port] = world.listeners["127.0.0.2", 81] = web.port
    hosts = ["api.test", "*.wild.test", "db.test:25", f"localhost:{web.port}", "127.0.0.2:81", "localhost:1"]
    secrets = {"TOKEN": Secret("the-real-value", hosts=["api.test"])}
    with Sandbox(need(name), network=hosts, secrets=secrets, audit=tmp_path / "log") as box:
        box.python(GET)
        for address in (
            "https://api.test",
            "http://a.wild.test",
            f"http://localhost:{web.port}",
            "http://127.0.0.2:81",
        ):
            assert value(box, f"get('{address}/table.csv')") == b"a,b\n1,2\n3,4\n"
        echo = value(box, "import os; get('https://api.test/?key=' + os.environ['TOKEN'])")
        assert secure_web.requests[-1][0] == "/?key=the-real-value" and b"the-real-value" not in echo

        refused = box.python("get('https://elsewhere.test/')")
        assert "Permission denied" in refused.error
        assert (
            "elsewhere.test:443 was refused" in refused.observation
            and "/net elsewhere.test" in refused.observation
        )
        assert (
            "api.test:22 was refused" in box.python("socket.create_connection(('api.test', 22))").observation
        )
        assert "elsewhere.test" not in world.looked_up
        assert box.python("socket.create_connection(('localhost', 1))").exception == "ConnectionRefusedError"

        # Its loopback is still its own, and a port of the host's that is not listed is out of reach.
        own = "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname()); s.accept()"
        assert box.python(own).notes == []
        unlisted = box.python(f"socket.create_connection(('localhost', {port}))")
        assert (
            unlisted.exception == "ConnectionRefusedError"
            and unlisted.observation.count(f"/net localhost:{port}") == 1
        )

        value(box, "db = socket.socket(); db.connect(('db.test', 25))")
        with listener.accept()[0] as server:
            server.sendall(b"hello")
            assert value(box, "db.recv(5)") == b"hello"
            assert box.python("import os; os._exit(1)").state == "rolled_back"
            assert has_ended(server)
        with box.checkpoint() as mark:
            value(box, "db = socket.create_connection(('db.test', 25))")
            box.rewind(mark)
        with listener.accept()[0] as server:
            assert has_ended(server)
        box.core.connection.clear()  # as before a restore, which must leave the certificates
        value(box, GET + "db = socket.create_connection(('db.test', 25)); assert get('https://api.test/')")
        value(box, "import os; os.remove(os.environ['SSL_CERT_FILE'])")  # as when code empties /tmp
        value(box, "assert get('https://api.test/')")
        assert box.list_files() == {}
    with listener.accept()[0] as server:
        assert has_ended(server)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    logged = [(line["input"], line["verdict"]) for line in lines if line["tool"] == "network"]
    assert all(line["status"] != "started" for line in lines)
    assert logged[0] == ("api.test:443", "allowed") and ("elsewhere.test:443", "refused") in logged
    assert logged.count(("db.test:25", "allowed")) == 3 and "the-real-value" not in str(lines)


@pytest.mark.parametrize("boundary", ["docker", "bubblewrap", "restricted"])
def test_libraries_and_programs_work_unchanged(boundary, world, secure_web, tmp_path):
    for name in ("api.test", "other.test"):
        world.add(name, 443, secure_web.port)
    git = "git init -q -b main && echo hi > a.txt && git add . && git -c user.name=a -c user.email=a@b.test commit -qm a && git update-server-info"
    subprocess.run(git, shell=True, check=True, cwd=tmp_path)
    secure_web.folder = tmp_path
    secrets = {"TOKEN": Secret("the-real-value", hosts="api.test")}
    policy = Policy(also=["curl", "git clone *"])
    with Sandbox(need(boundary), network=["api.test", "other.test"], secrets=secrets, policy=policy) as box:
        box.python("import asyncio, httpx, pandas, requests", timeout=120)
        for host in ("api.test", "other.test"):  # the first one's TLS is opened, and the second one's is not
            url = f"https://{host}/table.csv"
            assert value(
                box, f"requests.get('{url}').text == httpx.get('{url}').text == 'a,b\\n1,2\\n3,4\\n'"
            )
            assert value(box, f"int(pandas.read_csv('{url}').b.sum())") == 6
            assert value(box, f"asyncio.run(httpx.AsyncClient().get('{url}')).status_code") == 200
            assert box.shell(f"curl -sS {url}").stdout == "a,b\n1,2\n3,4\n"
            cloned = box.shell(f"git clone -q https://{host}/files/.git {host} && cat {host}/a.txt")
            assert cloned.stdout == "hi\n", cloned.observation
        assert box.shell('curl -sS -u "me:$TOKEN" https://api.test/').ok
        assert secure_web.requests[-1][1]["Authorization"] == "Basic bWU6dGhlLXJlYWwtdmFsdWU="


def test_a_slow_host_holds_up_neither_a_timeout_nor_other_connections(any_backend, world, web):
    world.add("api.test", 80, web.port)
    together = threading.Barrier(3, timeout=30)
    with Sandbox(any_backend, network=["api.test"]) as box:
        world.before_dial = together.wait
        code = """
import asyncio, socket
async def status():
    reader, writer = await asyncio.open_connection("api.test", 80)
    writer.write(b"GET / HTTP/1.0\\r\\n\\r\\n")
    return await reader.readline()
async def all_three(): return await asyncio.gather(status(), status(), status())
asyncio.run(all_three())"""
        assert value(box, code) == [b"HTTP/1.1 200 OK\r\n"] * 3
        world.before_dial = (late := threading.Event()).wait
        timed_out = box.python("socket.create_connection(('api.test', 80), timeout=0.2)")
        late.set()
        assert timed_out.exception == "TimeoutError"
        failed = box.python("socket.create_connection(('api.test', 443), timeout=30)")
        assert failed.exception == "ConnectionResetError"
        assert "api.test:443 failed: Connection refused" in failed.observation


def test_the_limits_on_connections_and_bytes_hold(any_backend, web):
    url, limits = f"http://localhost:{web.port}", Limits(connections=2, network_mb=8)
    with Sandbox(any_backend, network=[f"localhost:{web.port}"], limits=limits) as box:
        box.python(GET)
        cut = box.python(f"get('{url}/zeros?size={16 << 20}')")
        assert not cut.ok and "network_mb" in cut.observation
        assert value(box, f"len(get('{url}/zeros?size={4 << 20}'))") == 4 << 20
        full = box.python(f"[socket.create_connection(('localhost', {web.port})) for _ in range(3)]")
        assert not full.ok and "2 connections are open" in full.observation


def test_a_named_session_takes_its_list_from_whoever_opens_it(any_backend, web, tmp_path):
    fetch = GET + f"get('http://localhost:{web.port}/table.csv') and kept"
    with Sandbox(any_backend, name="a", store=tmp_path, network=[f"localhost:{web.port}"]) as box:
        assert value(box, "kept = 7\n" + fetch) == 7
        box.flush()
        box.core.connection.channel.close()  # as when the guest dies
        assert value(box, fetch) == 7 and box.restarts == 1
        with box.fork() as twin:
            assert value(twin, fetch) == 7
    with Sandbox(any_backend, name="a", store=tmp_path, network=[]) as box:
        assert box.describe_network() == "There is no network."
        assert value(box, "kept") == 7 and not box.python(fetch).ok


def test_a_saved_session_holds_no_list_and_no_secret_and_works_with_the_same_ones(any_backend, web, tmp_path):
    host = f"localhost:{web.port}"
    options = {"network": [host], "secrets": {"TOKEN": Secret("the-real-value", hosts="localhost")}}
    with Pool(1, backend=any_backend, preload=["json"], **options) as pool, pool.take() as box:
        value(box, GET + f"import os; url = 'http://{host}/?key=' + os.environ['TOKEN']; echo = get(url)")
        box.save(tmp_path / "saved")
        with box.fork(network=[]) as shut:
            assert not shut.python("get(url)").ok and not shut.python("os.environ['TOKEN']").ok
    with Sandbox.load(tmp_path / "saved", any_backend, **options) as box:
        assert value(box, "get(url) == echo and b'the-real-value' not in echo")
        assert web.requests[-1][0] == "/?key=the-real-value"


def test_a_guest_that_no_gateway_serves_yet_is_refused_and_does_not_hang(any_backend, web, monkeypatch):
    monkeypatch.setattr("sandbox.network.gateway.Gateway.serve", lambda *arguments: None)
    with Sandbox(any_backend, network=[f"localhost:{web.port}"]) as box:
        assert "refused" in box.python(GET + f"get('http://localhost:{web.port}/')").error


def test_a_sandbox_with_no_network_loads_nothing_of_it(any_backend):
    code = f"""
import sys, sandbox
with sandbox.Sandbox({any_backend!r}) as box:
    print(box.describe_network(), box.python("import sys; [m for m in sys.modules if m.endswith(('.network', 'supervisor.streams'))]").value)
print([name for name in sys.modules if name.startswith(("sandbox.network.", "sandbox.host.streams", "h11", "cryptography"))])"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "There is no network. []\n[]\n", run.stderr
