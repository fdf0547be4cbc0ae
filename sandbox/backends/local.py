"""What the two backends that run the host's own Python have in common."""

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence

from ..errors import SandboxError
from ..guest.linux import processes
from ..text import printable
from .jail import BOOT, PYTHON_OPTIONS, Spec

# -S, because .pth files lead to source trees that are not shared; the guest is told the package folders.
COMMAND = [sys.executable, *PYTHON_OPTIONS, "-S", "-c", BOOT]
PATH = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
# Not all of /usr or /etc: projects live in /usr/src, and passwords in /etc.
_SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/local/bin /usr/local/lib
    /usr/local/share/fonts /usr/share/awk /usr/share/file /usr/share/fontconfig /usr/share/fonts
    /usr/share/matplotlib /usr/share/misc /usr/share/poppler /usr/share/zoneinfo /etc/alternatives /etc/fonts
    /etc/ld.so.cache /etc/localtime /etc/magic /etc/matplotlibrc /etc/mime.types /etc/apache2/mime.types
    /etc/httpd/conf/mime.types /etc/os-release
"""


def site_packages() -> list[str]:
    names = ("site-packages", "dist-packages")
    return [path for path in sys.path if os.path.basename(path) in names and os.path.isdir(path)]


def fetched(spec: Spec) -> list[str]:
    """The folder of the packages that were asked for, if any were. Raises PackageError."""
    if not spec.packages:
        return []
    from .packages import folder_for

    return [folder_for(spec.packages, site_packages())]


def environment(spec: Spec, fetched: list[str], temporary: str = "/tmp") -> dict[str, str]:
    return {**spec.environment(temporary), "PATH": PATH, **({"PYTHONPATH": fetched[0]} if fetched else {})}


@functools.cache
def _python_paths() -> list[str]:
    """The interpreter and its libraries. Not its prefix: a virtual environment may be a project's root."""
    paths = [os.path.join(sys.prefix, "pyvenv.cfg"), os.path.dirname(os.__file__)]
    paths += [sysconfig.get_config_var("DESTSHARED") or "", os.path.join(sys.base_prefix, "lib")]
    paths.append(os.path.join(sys.base_prefix, "share", "zoneinfo"))
    link = sys.executable
    while os.path.islink(link):
        paths.append(link)
        link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
    return [*paths, link, os.path.join(os.path.dirname(sys.executable), "python3"), os.path.realpath(link)]


def visible_paths(fetched: Sequence[str] = ()) -> list[str]:
    """All of the host that a guest may read, with none that lies within another."""
    paths = {
        path
        for path in (*_SYSTEM.split(), *_python_paths(), *site_packages(), *fetched)
        if os.path.exists(path)
    }
    visible = sorted(path for path in paths if not any(path.startswith(f"{other}/") for other in paths))
    for path in visible:
        if f"{os.getcwd()}/".startswith(f"{os.path.realpath(path)}/"):
            raise SandboxError(
                f"The current folder lies in {path}, which the sandbox must be able to read. "
                "Start from another folder, or use the docker backend."
            )
    return visible


class LocalJail:
    def __init__(self, command: list[str], environment: dict[str, str], clean_up: Callable[[], None]) -> None:
        self._clean_up = clean_up
        self._stderr = b""
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                # A session of its own: Ctrl-C at the terminal is the host's to pass on.
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=environment,
                    cwd="/",
                    start_new_session=True,
                )
            except OSError as error:
                self._socket.close()
                clean_up()
                raise SandboxError(f"Cannot start {command[0]}: {error.strerror}.") from None

    def send(self, data: bytes, seconds: float) -> None:
        self._socket.settimeout(seconds)
        self._socket.sendall(data)

    def receive(self, seconds: float) -> bytes:
        self._socket.settimeout(seconds)
        if data := self._socket.recv(1 << 17):
            return data
        raise EOFError("the guest ended")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # reaches the guest even if a fork of ours holds a copy
        self._socket.close()
        assert self._process.stderr
        with self._process.stderr as stderr:
            ended = select.poll()
            ended.register(stderr, 0)
            if not ended.poll(2000):
                self._kill()
            os.set_blocking(stderr.fileno(), False)
            self._stderr = stderr.read() or b""
        self._process.wait()
        self._clean_up()

    def error_output(self) -> str:
        return printable(self._stderr.decode(errors="replace").strip().rpartition("\n")[2][:500])

    def _kill(self) -> None:
        self._process.send_signal(signal.SIGSTOP)  # it stays the parent of every orphan until they are dead
        for _ in range(1000):
            if not (living := [each.pid for each in processes.descendants(self._process.pid) if each.alive]):
                break
            processes.kill(living)
        self._process.kill()
