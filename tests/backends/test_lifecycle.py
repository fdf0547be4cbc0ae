"""Choosing, starting and ending sandboxes, and leaving nothing behind."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, need

from sandbox import Sandbox, SandboxError
from sandbox.backends import end_unused_templates, launch
from sandbox.guest.linux import processes
from sandbox.host import execution

HOST = """
import sys, time
from sandbox import Sandbox
with Sandbox(sys.argv[1]) as box:
    def tell(text):
        print(box.workspace, flush=True)
        if sys.argv[2] == "exception":
            input()
            raise RuntimeError
    box.python("import os, time\\nif os.fork(): print(end='go')\\ntime.sleep(40)", on_output=tell)
"""


def test_a_container_keeps_one_connection_to_its_engine():
    def sockets():
        gc.collect()
        return {each.name for each in Path("/proc/self/fd").iterdir() if each.is_socket()}

    need("docker")
    before = sockets()
    with Sandbox("docker") as box:
        assert len(sockets() - before) == 1 and box.python("6 * 7").value == "42"


def containers(host_pid):
    import docker

    with docker.from_env().api as api:
        found = api.containers(all=True, filters={"label": f"sandcell={host_pid}"})
        with contextlib.suppress(docker.errors.NotFound):
            return [api.inspect_container(each["Id"]) for each in found]
    return found


def alive(pid):
    return b") Z" not in (processes.read(f"/proc/{pid}/stat") or b") Z")


@pytest.mark.parametrize("ending", ["exception", "SIGINT", "SIGKILL"])
def test_nothing_is_left_however_the_host_ends(backend, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOST, backend, ending], text=True, **pipes) as host:
        workspace = host.stdout.readline().strip()
        root = containers(host.pid)[0]["State"]["Pid"] if backend == "docker" else host.pid
        pids = [process.pid for process in processes.descendants(root)]
        assert len(pids) >= 4
        if ending != "exception":
            host.send_signal(getattr(signal, ending))
        host.communicate("\n")
    assert eventually(lambda: not any(map(alive, pids)))
    if backend == "docker":
        assert eventually(lambda: not containers(host.pid))
    if backend == "restricted":
        assert eventually(lambda: not Path(workspace).parent.exists())


def test_signals_that_the_host_blocks_or_ignores_work_in_the_sandbox(backend):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGUSR1])
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        box = Sandbox(backend)
    finally:
        signal.signal(signal.SIGUSR1, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with box:
        assert box.shell("echo a", timeout=10).status == "ok"
        assert box.python("import signal\nsignal.raise_signal(signal.SIGUSR1)").status == "crashed"


@pytest.mark.parametrize("options", [{"policy": "policy.toml"}, {"limits": {"timeout": 1}}])
def test_an_option_of_the_wrong_type_is_refused_at_once(options):
    with pytest.raises(TypeError, match=r"Policy\.from_file"):
        Sandbox(**options)


def held():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), threading.active_count(), len(processes.descendants(os.getpid()))


def test_opening_and_closing_leaks_nothing(backend):
    def round_trip():
        with Sandbox(backend) as box:
            assert asyncio.run(box.apython("1")).ok and box.shell("ls").ok
        return box

    earlier = threading.enumerate()
    round_trip()
    end_unused_templates()
    eventually(lambda: all(t in earlier for t in threading.enumerate() if t.name.startswith("sandcell")))
    before = held()
    kept = [round_trip() for _ in range(5 if backend == "docker" else 15)]
    end_unused_templates()
    assert eventually(lambda: all(now <= was for now, was in zip(held(), before, strict=True))) and kept


def test_many_calls_leak_no_descriptor_in_the_supervisor():
    import resource

    with Sandbox(need("restricted")) as box:
        resource.prlimit(box.core.connection.channel._jail.pid, resource.RLIMIT_NOFILE, (230, 230))
        for _ in range(220):
            assert box.shell("ls").ok
            assert box.python("import os\nos.system('ls')\nos._exit(0)").state == "rolled_back"
            box.reset()


def test_a_dropped_sandbox_ends(any_backend):
    before = held()
    assert Sandbox(any_backend).python("1").ok
    assert eventually(lambda: all(now <= was for now, was in zip(held(), before, strict=True)))


def test_calls_from_many_threads_never_mix(box):
    def work(number):
        code = f"for _ in range(50): print({number})"
        result = box.python(code) if number % 4 else box.shell(f"echo {number}")
        return set(result.stdout.split()) == {str(number)}

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(120)))


async def test_async_calls_run_in_the_order_made(any_box):
    any_box.python("seen = []")
    await asyncio.gather(*(any_box.apython(f"seen.append({number})") for number in range(30)))
    assert any_box.python("seen == list(range(30))").value == "True"


def test_close_stops_a_running_call_and_later_calls_are_errors(box):
    box.python(
        "print('go'); import time; time.sleep(40)",
        on_output=lambda text: threading.Thread(target=box.close).start(),
    )
    with pytest.raises(SandboxError, match="closed"):
        box.python("1")


def test_a_callback_cannot_reenter_its_sandbox(any_box):
    with pytest.raises(SandboxError, match="callback"):
        any_box.python("print(1)", on_output=lambda text: any_box.python("2"))
    assert any_box.python("3").observation == "3"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "timeout")])
def test_a_dead_or_silent_supervisor_is_replaced_and_shared_files_return(
    number, status, tmp_path, monkeypatch
):
    monkeypatch.setattr(execution, "_SILENCE", 0.5)
    (tmp_path / "shared").write_text("s")
    with Sandbox(need("restricted"), files=[tmp_path / "shared"]) as box:
        supervisor, old = box.core.connection.channel._jail.pid, box.workspace
        pids = [process.pid for process in processes.descendants(supervisor)]
        code = "print(end='go'); import time; time.sleep(30)"
        result = box.python(code, timeout=1, on_output=lambda text: os.kill(supervisor, number))
        assert (result.status, result.state) == (status, "lost")
        assert box.python("open('shared').read()").value == "'s'"
        assert not os.path.exists(old) and eventually(lambda: not any(map(alive, pids)))


def test_auto_takes_the_first_that_works_and_a_name_never_falls_back(monkeypatch, tmp_path):
    need("restricted")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("PATH", str(tmp_path))
    with Sandbox() as box:
        assert box.backend == "restricted"
    for options, remedy in [({"backend": "docker"}, "start Docker"), ({"runtime": "runsc"}, "start Docker")]:
        with pytest.raises(SandboxError, match=remedy):
            Sandbox(**options)
    with pytest.raises(SandboxError, match="install bubblewrap"):
        Sandbox("bubblewrap")
    with pytest.raises(ValueError, match="bubblewrap"):
        Sandbox("bubblewarp")


def test_auto_prefers_docker_only_once_its_image_exists(monkeypatch):
    need("docker")
    with Sandbox() as box:
        assert box.backend == "docker"
    monkeypatch.setattr("sandbox.backends.docker.engine.DEFAULT_IMAGE", "sandcell-test-missing")
    with Sandbox() as box:
        assert box.backend != "docker"
    with pytest.raises(SandboxError, match="sandcell build"):
        Sandbox("docker")


def test_auto_builds_the_image_when_docker_is_the_only_choice(monkeypatch):
    import docker

    def only_docker(name, spec):
        if name != "docker":
            raise SandboxError("Not here.")
        return launch(name, spec)

    need("docker")
    tag = f"sandcell-test-{os.getpid()}"
    with docker.from_env().api as api:
        monkeypatch.setattr("sandbox.backends.docker.engine.DEFAULT_IMAGE", tag)
        monkeypatch.setattr(
            "sandbox.backends.docker.image.build_image", lambda: api.tag("sandcell-sandbox", tag)
        )
        with Sandbox(launcher=only_docker) as box:
            assert box.backend == "docker"
        api.remove_image(tag)


def test_the_container_is_hardened_and_gets_no_proxy_password(tmp_path, monkeypatch):
    need("docker")
    (tmp_path / "config.json").write_text(
        '{"proxies": {"default": {"httpProxy": "http://u:hunter2@127.0.0.1:9"}}}'
    )
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with Sandbox("docker") as box:
        assert "hunter2" not in box.python("import os\ndict(os.environ)").value
        container = containers(os.getpid())[0]
    host = container["HostConfig"]
    assert (host["NetworkMode"], host["ReadonlyRootfs"], host["CapDrop"], host["Init"]) == (
        "none",
        True,
        ["ALL"],
        True,
    )
    assert host["SecurityOpt"] == ["no-new-privileges"] and host["LogConfig"]["Type"] == "none"
    assert host["Memory"] == host["MemorySwap"] > 0 and host["PidsLimit"] > 0 and host["CpuQuota"] > 0
    assert container["Config"]["User"] == "65534:65534" and all(
        "size=" in each for each in host["Tmpfs"].values()
    )


def test_losing_the_engine_during_a_call_is_an_error_and_not_a_hang(tmp_path, monkeypatch):
    """The real engine, through a relay that is cut: other tests are using the engine itself."""
    need("docker")
    real = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")
    monkeypatch.chdir(tmp_path)
    ends = [listener := socket.create_server("relay", family=socket.AF_UNIX)]

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def serve():
        with contextlib.suppress(OSError):
            for _ in range(50):
                pair = listener.accept()[0], socket.socket(socket.AF_UNIX)
                pair[1].connect(real)
                ends.extend(pair)
                for direction in (pair, pair[::-1]):
                    threading.Thread(target=pump, args=direction, daemon=True).start()

    def cut(text):
        for end in ends:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=serve, daemon=True).start()
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", "unix:///proc/self/cwd/relay")
        with Sandbox("docker") as box, pytest.raises(SandboxError, match="Docker engine"):
            box.python("print(end='go'); import time; time.sleep(40)", on_output=cut)
    assert eventually(lambda: not containers(os.getpid()))
