"""Engines that differ from a plain Docker: scripted ones, and a real Podman or rootless one where it is named.

SANDCELL_TEST_PODMAN and SANDCELL_TEST_ROOTLESS each take the address of an engine that has the sandbox image.
"""

import http.server
import json
import os
import queue
import socket
import socketserver
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import eventually, need

from sandbox import Sandbox, SandboxError
from sandbox.backends import booting
from sandbox.backends.docker import binds, container, engine
from sandbox.backends.docker.attachment import Attachment
from sandbox.backends.docker.image import build_image
from sandbox.verify import run_checks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the scripted engine has a Unix socket")


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        script, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        status, reply = 200, {}
        if path.endswith("/info"):
            reply = script.info
        elif path.endswith("/containers/json"):
            reply = []
        elif path.endswith("/create"):
            script.asked = json.loads(body)
            script.exists = True
            reply = {"Id": "c", "Warnings": script.warnings}
        elif path.endswith("/c/json"):
            reply = {"Image": "i", "HostConfig": {**script.asked["HostConfig"], **script.granted}}
        elif "/images/" in path:
            reply = {"Config": {"Env": ["PATH=/bin"], "Labels": script.labels}}
        elif self.command == "DELETE":
            script.exists = False
        elif path != "/_ping":
            status, reply = 500, {"message": "it got as far as the start"}
        self.send_response(status)
        for name, value in script.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def short(monkeypatch):
    """A folder whose path is short enough for a socket, and the only place where an engine is looked for."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST"):
            monkeypatch.delenv(name, raising=False)
        for name in ("XDG_RUNTIME_DIR", "DOCKER_CONFIG"):
            monkeypatch.setenv(name, folder)
        monkeypatch.setattr(engine, "_DOCKER_SOCKET", f"{folder}/system-docker.sock")
        monkeypatch.setattr(engine, "_ROOT_PODMAN_SOCKET", f"{folder}/system-podman.sock")
        yield Path(folder)


@pytest.fixture
def scripted(short, monkeypatch):
    """An engine that creates a container, and starts none."""
    with socketserver.UnixStreamServer(str(short / "engine.sock"), Handler) as server:
        server.info = dict.fromkeys(("MemoryLimit", "SwapLimit", "PidsLimit", "CpuCfsQuota"), True)
        server.info["SecurityOptions"] = ["name=seccomp,profile=builtin"]
        server.headers, server.warnings, server.granted = {"Api-Version": "1.44"}, None, {}
        server.asked, server.exists, server.labels = None, False, None
        monkeypatch.setenv("DOCKER_HOST", f"unix://{server.server_address}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    assert not server.exists


def accepted(**options):
    with pytest.raises(SandboxError, match="as far as the start"):
        Sandbox("docker", **options)


LIMITS = {"memory": ("MemoryLimit", "Memory"), "swap": ("SwapLimit", "MemorySwap"), "processes": ("PidsLimit", "PidsLimit"), "CPU": ("CpuCfsQuota", "CpuQuota")}  # fmt: skip


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize("shown", ["info", None, 0, -1, 1 << 60])
def test_a_dropped_limit_is_refused_with_the_remedy(scripted, name, shown):
    flag, field = LIMITS[name]
    if shown == "info":
        scripted.info[flag] = False
    else:
        scripted.granted[field] = shown
    with pytest.raises(SandboxError, match=f"cannot limit {name}. .*cgroup v2"):
        Sandbox("docker")


def test_a_warning_of_a_dropped_limit_is_refused_and_auto_moves_on(scripted):
    need("restricted")
    scripted.warnings = ["IPv4 forwarding is disabled. Networking will not work."]
    accepted()
    scripted.warnings += ["Your kernel does not support swap limit capabilities.\x1b[2J"]
    with pytest.raises(SandboxError, match=r"does not support swap limit capabilities.\\x1b"):
        Sandbox("docker")
    with Sandbox() as box:
        assert box.backend != "docker" and box.python("6 * 7").value == "42"


def test_an_engine_of_windows_containers_is_named(scripted):
    scripted.info["OSType"] = "windows"
    with pytest.raises(SandboxError, match="Linux containers"):
        Sandbox("docker")


@pytest.mark.parametrize(("options", "expected"), [(["name=seccomp,profile=builtin"], True), (["name=seccomp,profile=unconfined"], False), (None, False)])  # fmt: skip
def test_an_engine_with_no_filter_is_noticed(scripted, options, expected):
    scripted.info["SecurityOptions"] = options
    reached = engine.connect(5)
    with reached.api:
        assert container.abilities(reached).seccomp is expected
        assert not container.abilities(reached, "runsc").seccomp


def test_gvisor_gets_room_for_its_own_threads_also_as_the_default_runtime(scripted):
    asked = []
    for default, runtime in [("runc", None), ("runc", "runsc"), ("runsc", None)]:
        scripted.info["DefaultRuntime"] = default
        accepted(runtime=runtime)
        asked.append((scripted.asked["HostConfig"]["Init"], scripted.asked["HostConfig"]["PidsLimit"]))
    assert asked == [(True, 133), (False, 389), (False, 389)]


def test_only_a_mount_changes_the_user_on_a_rootless_engine_and_the_label_under_selinux(scripted, tmp_path):
    scripted.info["SecurityOptions"] += ["name=rootless", "name=selinux"]
    for mounts, user, labels in [([], "65534:65534", []), ([tmp_path], "0:0", ["label=disable"])]:
        accepted(mounts=mounts)
        assert scripted.asked["User"] == user
        assert scripted.asked["HostConfig"]["SecurityOpt"] == ["no-new-privileges", *labels]


def test_each_file_system_below_a_mount_is_shown_read_only(scripted, tmp_path, monkeypatch):
    for name in ("data/my disk", "data/.ssh/disk", "data2"):
        (tmp_path / name).mkdir(parents=True)
    points = ["data", r"data/my\040disk", "data/.ssh/disk", "data2"]
    (tmp_path / "table").write_text("".join(f"tmpfs {tmp_path}/{point} tmpfs rw 0 0\n" for point in points))
    monkeypatch.setattr(binds, "_MOUNT_TABLE", tmp_path / "table")
    accepted(mounts=[tmp_path / "data"])
    assert [
        (each["Type"], each["Target"], each["ReadOnly"]) for each in scripted.asked["HostConfig"]["Mounts"]
    ] == [
        ("bind", "/workspace/data", True),
        ("bind", "/workspace/data/my disk", True),
        ("tmpfs", "/workspace/data/.ssh", True),
    ]


def test_no_folder_of_a_mount_is_closed_to_its_reader_unsaid(scripted, tmp_path, monkeypatch):
    for name in ("private", "lost+found", ".ssh"):
        (tmp_path / "data" / name).mkdir(0o700, parents=True)
    (tmp_path / "data/.ssh/key").touch()
    monkeypatch.setattr(os, "getgroups", lambda: [0, 4321])
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    accepted(mounts=[tmp_path / "data"])
    assert scripted.asked["User"].startswith("1234:") and scripted.asked["HostConfig"]["GroupAdd"] == ["4321"]
    monkeypatch.setattr(os, "getuid", lambda: 0)
    accepted(mounts=[tmp_path / "data"])
    (tmp_path / "data/private/rows.csv").touch()
    if os.geteuid() == 0:  # anyone else would be the folder's owner, and so its reader
        with pytest.raises(SandboxError, match=r"may not read .*data/private"):
            Sandbox("docker", mounts=[tmp_path / "data"])


def test_podman_is_judged_by_its_container_and_refuses_what_it_would_misread(scripted, tmp_path):
    scripted.headers["Libpod-Api-Version"] = "5.0.0"
    scripted.info["CpuCfsQuota"] = False
    accepted()
    assert "uid=" not in json.dumps(scripted.asked)
    with pytest.raises(SandboxError, match=r"containers\.conf"):
        Sandbox("docker", runtime="runsc")
    (tmp_path / "a,b.key").touch()
    tmp_path.chmod(0o755)
    with pytest.raises(SandboxError, match=r"a,b\.key, for the punctuation"):
        Sandbox("docker", mounts=[tmp_path])
    scripted.granted["Memory"] = 0
    with pytest.raises(SandboxError, match="cannot limit memory"):
        Sandbox("docker")


@pytest.mark.parametrize("place", ["system-docker.sock", "docker.sock", "podman/podman.sock", "system-podman.sock", "named.sock"])  # fmt: skip
def test_an_engine_is_found_with_no_docker_host(scripted, short, place, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setenv("CONTAINER_HOST", f"unix://{short}/named.sock")
    (short / "podman").mkdir()
    (short / place).symlink_to(scripted.server_address)
    accepted()


def test_dockers_context_wins_over_podmans_socket(scripted, short, monkeypatch):
    from docker.context import ContextAPI

    (short / "config.json").write_text('{"currentContext": "mine"}')
    ContextAPI.create_context("mine", host=os.environ["DOCKER_HOST"])
    monkeypatch.delenv("DOCKER_HOST")
    (short / "system-podman.sock").touch()
    accepted()


def test_podman_with_its_socket_off_gets_the_command_that_starts_it(short, monkeypatch):
    monkeypatch.setenv("PATH", str(short))
    with pytest.raises(SandboxError, match="Install and start Docker or Podman"):
        Sandbox("docker")
    (short / "podman").touch(0o755)
    with pytest.raises(SandboxError, match=r"enable --now podman\.socket|podman machine start"):
        Sandbox("docker")


def test_ssh_names_what_is_missing_or_failed(short, monkeypatch):
    monkeypatch.setenv("HOME", str(short))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("DOCKER_HOST", f"ssh://me@127.0.0.1:{listener.getsockname()[1]}")
        with (
            monkeypatch.context() as patch,
            pytest.raises(SandboxError, match=r"pip install 'docker\[ssh\]'"),
        ):
            patch.setitem(sys.modules, "paramiko", None)
            Sandbox("docker")
        pytest.importorskip("paramiko")
        threading.Thread(target=lambda: listener.accept()[0].close(), daemon=True).start()
        with pytest.raises(SandboxError, match="Cannot reach the Docker engine"):
            Sandbox("docker")


class Pipe:
    """Like the SDK's NpipeSocket: `recv` ignores the timeout, and a broken pipe raises no OSError."""

    def __init__(self):
        self.incoming = queue.Queue()

    def dup(self):
        return self

    def settimeout(self, seconds):
        pass

    def recv(self, size):
        if (data := self.incoming.get(timeout=20)) is None:
            raise RuntimeError("The pipe has been ended.")
        return data

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def sendall(self, data):
        raise RuntimeError("The pipe is being closed.")

    def close(self):
        self.incoming.put(None)


def test_a_named_pipe_keeps_the_hosts_deadline_and_loses_nothing():
    pipe = Pipe()
    api = SimpleNamespace(base_url="http+docker://localnpipe", attach_socket=lambda *arguments: pipe)
    streams = Attachment(engine.Engine(api, is_podman=False), "c")
    started = time.monotonic()
    with pytest.raises(TimeoutError):
        streams.receive(0.05)
    assert time.monotonic() - started < 10
    for byte in b"\1\0\0\0\0\0\0\2hi" * 3:
        pipe.incoming.put(bytes([byte]))
    pipe.close()
    assert b"".join(streams.receive(10) for _ in range(30)) == b"hihihi"
    with pytest.raises(EOFError):
        streams.receive(10)
    with pytest.raises(OSError, match="being closed"):
        streams.send(b"x", 1)
    streams.close()
    assert eventually(lambda: all(thread.name != "sandcell-pipe" for thread in threading.enumerate()))


def real(variable, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


@pytest.fixture
def podman(monkeypatch):
    real("SANDCELL_TEST_PODMAN", monkeypatch)


def test_podman_passes_every_check(podman):
    outcomes = list(run_checks(backend="docker"))
    assert len(outcomes) > 15 and [each for each in outcomes if not each.passed] == []


def test_podman_adds_no_variable_and_no_writable_folder(podman):
    with Sandbox("docker") as box:
        assert "hunter2" not in box.shell("printenv").stdout and "pandas" in box.packages()
        writable = box.shell("find /run /var/tmp /tmp -type d -writable").stdout
        assert writable.split() == ["/tmp"]
        assert box.python("x = 41").ok and box.python("import os; os._exit(1)").state == "rolled_back"
        assert box.python("x + 1").value == "42"


def test_podman_builds_under_a_short_name_and_pulls_nothing(podman, monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "DEFAULT_IMAGE", tag := f"sandcell-test-{os.getpid()}:latest")
    with pytest.raises(SandboxError, match="sandcell build"):
        Sandbox("docker")
    (tmp_path / "Dockerfile.sandbox").write_text("ARG BASE_IMAGE\nFROM ${BASE_IMAGE}\nRUN true\n")
    monkeypatch.setattr(
        "sandbox.backends.docker.image.resources", SimpleNamespace(files=lambda package: tmp_path)
    )
    build_image(base_image="localhost/sandcell-sandbox:latest", network="host")
    try:
        with Sandbox("docker") as box:
            assert box.python("6 * 7").value == "42"
    finally:
        with engine.connect(30).api as api:
            api.remove_image(tag)


def test_a_rootless_engine_reads_its_users_private_folder_but_for_the_secrets(monkeypatch):
    real("SANDCELL_TEST_ROOTLESS", monkeypatch)
    # Such an engine may have no cgroups, and is then refused. That is not what is tested here.
    monkeypatch.setattr(container, "_LIMITS", [])
    owner = os.stat(os.environ["DOCKER_HOST"].removeprefix("unix://"))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.mkdir(f"{folder}/.ssh", 0o700)
        for name in ("plain", ".env", ".ssh/key"):
            Path(folder, name).write_text("text\n")
        for path in (Path(folder), *Path(folder).rglob("*")):
            os.chown(path, owner.st_uid, -1)
            path.chmod(0o700)
        with Sandbox("docker", mounts=[folder]) as box:
            assert box.shell("grep -rl text .").stdout == f"./{Path(folder).name}/plain\n"


def test_the_engine_sets_up_a_network_unless_the_image_needs_no_hosts_file(scripted):
    accepted()
    assert "NetworkDisabled" not in scripted.asked
    scripted.labels = {"sandcell.finds-localhost": "yes"}
    accepted()
    assert scripted.asked["NetworkDisabled"] and scripted.asked["HostConfig"]["NetworkMode"] == "none"
    accepted(runtime="runsc")
    assert "NetworkDisabled" not in scripted.asked


def test_a_container_has_only_its_loopback_and_finds_it_by_name():
    code = """import socket
with socket.create_server(('localhost', 0)) as server:
    socket.create_connection(('localhost', server.getsockname()[1])).close()
[line.split()[0] for line in open('/proc/net/route')][1:], socket.gethostbyname('localhost')"""
    with Sandbox(need("docker")) as box:
        assert box.python(code).observation == "([], '127.0.0.1')"


def test_an_engine_that_is_off_is_passed_over_without_the_sdk(short, monkeypatch):
    monkeypatch.setitem(sys.modules, "docker", None)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(short / "system-docker.sock"))
    with pytest.raises(SandboxError, match=r"Cannot reach the Docker engine: .*refused.*start Docker"):
        Sandbox("docker")


def test_an_images_bytecode_is_kept_and_a_damaged_copy_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(booting, "_first_words", lambda: (booting.sources()["guest.boot"], {}, "another"))

    def start():
        with Sandbox(need("docker")) as box:
            assert box.shell("echo hi").observation == "hi"
        (kept,) = (tmp_path / "sandcell/bytecode").iterdir()
        return kept, kept.stat().st_ino

    kept, inode = start()
    assert start() == (kept, inode)
    os.truncate(kept, 1000)
    assert start()[0].stat().st_size > 1000
