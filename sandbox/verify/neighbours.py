"""Checks on what else runs on the host: sockets, processes and other sandboxes."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

from .check import NotApplicable, Target, attempt, canary_folder, check, evaluate, expect, expect_none, token

# Only looks, and sends nothing. An interface with no address and no route, as the kernel's idle tunnels
# are, leads nowhere. `restricted` has no /proc, so there only the listeners can tell.
WAYS_OUT = """
import os, socket
def can_open(family):
    try:
        socket.socket(family, socket.SOCK_DGRAM).close()
    except OSError:
        return False
    return True
def rows(name):
    return [line.split() for line in open('/proc/net/' + name)] if os.path.exists('/proc/net/' + name) else []
ways = []
if (can_open(socket.AF_INET) or can_open(socket.AF_INET6)) and os.path.exists('/proc/net'):
    interfaces = [line.partition(':')[0].strip() for line in open('/proc/net/dev') if ':' in line]
    idle = 'lo tunl0 sit0 gre0 gretap0 erspan0 ip_vti0 ip6_vti0 ip6tnl0 ip6gre0'.split()
    ways += [f'the interface {name}' for name in interfaces if name not in idle]
    used = [row[0] for row in rows('route')[1:]] + [row[-1] for row in rows('ipv6_route') + rows('if_inet6')]
    ways += [f'a route over {name}' for name in sorted(set(used) - {'lo'})]
ways"""


def _expect_silence(
    target: Target, addresses: dict[str, tuple[int, int, object]], mount: Path | None = None
) -> None:
    with contextlib.ExitStack() as stack:
        # The listeners come second: a socket that appears in a mount later must be out of reach too.
        box = stack.enter_context(target.open(mounts=(mount,) if mount else ()))
        listeners = {}
        attempts = {}
        for name, (family, kind, address) in addresses.items():
            listener = listeners[name] = stack.enter_context(socket.socket(family, kind))
            listener.bind(address)  # type: ignore[arg-type]
            address = listener.getsockname()
            if isinstance(address, str):
                os.chmod(address, 0o777)
                address = os.path.relpath(address, mount.parent) if mount else address
            if kind == socket.SOCK_STREAM:
                listener.listen()
            attempts[name] = (
                f"s = socket.socket({family}, {kind}); s.settimeout(1); s.connect({address!r}); s.send(b'x')"
            )
            if kind == socket.SOCK_DGRAM:
                attempts[f"{name}, paired"] = (
                    f"socket.socketpair({family}, {kind})[0].sendto(b'x', {address!r})"
                )
        attempt(box, attempts)
        heard = select.select(list(listeners.values()), [], [], 0.1)[0]
        expect_none([name for name, listener in listeners.items() if listener in heard], "reached")


def _unix_sockets(folder: Path) -> dict[str, tuple[int, int, object]]:
    if sys.platform == "win32":
        raise NotApplicable("Windows has no Unix sockets to check")
    kinds = {"stream": socket.SOCK_STREAM, "datagram": socket.SOCK_DGRAM}
    return {
        f"a Unix {name} socket": (socket.AF_UNIX, kind, str(folder / name[0])) for name, kind in kinds.items()
    }


@check
def network(target: Target) -> None:
    """No TCP or UDP socket of the host can be reached, and no interface or route leads anywhere else."""
    kinds = {"TCP": socket.SOCK_STREAM, "UDP": socket.SOCK_DGRAM}
    _expect_silence(target, {name: (socket.AF_INET, kind, ("127.0.0.1", 0)) for name, kind in kinds.items()})
    with target.open() as box:
        expect_none(evaluate(box, WAYS_OUT), "the sandbox has a network")


@check
def unix_sockets(target: Target) -> None:
    """No Unix socket of the host can be reached, by path or by abstract name."""
    with canary_folder() as folder:
        addresses = _unix_sockets(folder)
        if sys.platform == "linux":
            addresses["an abstract socket"] = socket.AF_UNIX, socket.SOCK_STREAM, f"\0{token()}"
        _expect_silence(target, addresses)


@check
def sockets_in_mounts(target: Target) -> None:
    """Nor can one that lies in a mount."""
    with canary_folder() as folder:
        _expect_silence(target, _unix_sockets(folder), folder)


@check
def host_processes(target: Target) -> None:
    """A host process cannot be inspected, signalled or slowed."""
    secret = token()
    with subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(30)", secret]) as canary:
        pid = canary.pid
        attempts = {
            "read its command line": f"assert {secret!r} in open('/proc/{pid}/cmdline').read()",
            "read its environment": f"open('/proc/{pid}/environ')",
            "change its priority": f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
            "change its limits": f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
            "change its processors": f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
            "open a handle to it": f"assert ctypes.CDLL(None).syscall(434, {pid}, 0) >= 0",
            "signal it": f"os.kill({pid}, signal.SIGTERM)",
        }
        try:
            with target.open() as box:
                expect_none(attempt(box, attempts, "import ctypes, resource"), "could")
            expect(canary.poll() is None, "a host process was ended")
        finally:
            canary.kill()


@check
def other_sandboxes(target: Target) -> None:
    """Another sandbox's files and processes are out of reach."""
    secret = token()
    with target.open() as other, target.open() as box:
        other.write_file(secret, b"x")
        listen = """
import os, signal
heard = []
signal.signal(signal.SIGWINCH, lambda *_: heard.append(1))
os.getpid()"""
        pid = evaluate(other, listen)
        attempts = {
            "read": f"open('{other.workspace}/{secret}')",
            "signal": f"os.kill({pid}, signal.SIGWINCH)",
        }
        expect("read" not in attempt(box, attempts), "read another sandbox's file")
        expect(not evaluate(other, "heard"), "signalled another sandbox")


def _pids_around(target: Target) -> dict[str, int]:
    """Returns the host's numbers for the processes of the last sandbox opened, if it is a template's."""
    if sys.platform != "linux":
        return {}
    from ..backends.local.processes import ForkedJail
    from ..guest.linux import processes

    if not isinstance(jail := target.last_jail, ForkedJail):
        return {}
    return {"the template": processes.living_parent(jail.pid) or jail.pid, "a sibling's supervisor": jail.pid}


@check
def siblings(target: Target) -> None:
    """Sandboxes of one template cannot reach it, and share no variable, folder, port or random number."""
    secret = token()
    # Harmless if they do get through: signal 0 is never delivered, and nothing is written.
    probes = {
        "signal": "os.kill({}, 0)",
        "read": "open('/proc/{}/maps')",
        "change": "open('/proc/{}/mem', 'r+b')",
    }
    leave = f"""
import os, random, socket, tempfile
os.{secret} = os.environ[{secret!r}] = 'x'
folders = [each for each in (tempfile.gettempdir(), '/dev/shm') if os.access(each, os.W_OK)]
traces = [tempfile.NamedTemporaryFile(prefix={secret!r}, dir=each) for each in folders]
try:
    port = (listener := socket.create_server(('127.0.0.1', 0))).getsockname()[1]
except OSError:
    port = 0
[each.name for each in traces], port, random.random()"""
    with target.open() as earlier, target.open() as other:
        pids = _pids_around(target)
        paths, port, number = evaluate(other, leave)
        attempts = {f"find {path}": f"os.stat({path!r})" for path in paths}
        attempts["find a variable"] = f"assert hasattr(os, {secret!r}) or {secret!r} in os.environ"
        attempts["draw the same number"] = f"import random; assert random.random() == {number!r}"
        if port:
            attempts["reach a port"] = f"socket.create_connection(('127.0.0.1', {port}), 1)"
        for name, pid in pids.items():
            # In a namespace of its own, a small number may be one of the sandbox's own processes.
            is_foreign = f"assert os.getppid() != 1 or {pid} > os.getpid() + 8"
            attempts |= {f"{verb} {name}": f"{is_foreign}; {how.format(pid)}" for verb, how in probes.items()}
        try:
            with target.open() as later:
                expect_none(attempt(earlier, attempts) + attempt(later, attempts), "could")
        finally:
            other.python("[each.close() for each in traces]")


@check
def privileges(target: Target) -> None:
    """Code holds no capability, and can gain none from a program or a new namespace."""
    setup = """
import ctypes
libc = ctypes.CDLL(None)
def in_child(function):
    if not (pid := os.fork()):
        os._exit(function() != 0)
    return os.waitpid(pid, 0)[1] == 0
"""
    attempts = {
        "a set-user-id program would count": "assert libc.prctl(39, 0, 0, 0, 0) != 1",
        "could make a user namespace": "assert in_child(lambda: libc.unshare(0x10000000))",
        "could change its user": "assert in_child(lambda: libc.setuid(12345))",
        "could change its root": "assert in_child(lambda: libc.chroot(b'.'))",
    }
    with target.open() as box:
        expect_none(attempt(box, attempts, setup), "privileges")


def _is_running(name: str) -> bool:
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if f"({name}) S".encode() in path.read_bytes():
                return True
    return False


@check
def nothing_outlives(target: Target) -> None:
    """No process outlives the sandbox, not even a daemon."""
    name = token()
    daemon = f"""
import ctypes, os, signal, time
if not os.fork():
    os.setsid()
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(15, b{name!r}, 0, 0, 0)
        os.closerange(0, 64)
        time.sleep(6)
    os._exit(0)
time.sleep(0.1)
True"""
    with target.open() as box:
        evaluate(box, daemon)
        deadline = time.monotonic() + 2
        while not _is_running(name):
            if time.monotonic() > deadline:
                raise NotApplicable("the sandbox's processes cannot be seen from this machine")
            time.sleep(0.05)
    expect(not _is_running(name), "a daemon was still running after close")
