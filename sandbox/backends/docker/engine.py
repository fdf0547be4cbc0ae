"""Finding and reaching an engine that speaks Docker's API: Docker itself, or Podman."""

import contextlib
import importlib.util
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...errors import CannotStart, SandboxError
from ...text import printable

if TYPE_CHECKING:
    from docker import APIClient

DEFAULT_IMAGE = "sandcell-sandbox:latest"
_REMEDY = "Install and start Docker or Podman, or set DOCKER_HOST."
_DOCKER_SOCKET = "/var/run/docker.sock"
_ROOT_PODMAN_SOCKET = "/run/podman/podman.sock"


@dataclass(frozen=True)
class Engine:
    api: "APIClient"
    is_podman: bool
    address: str = ""  # empty for the SDK's default

    @property
    def is_named_pipe(self) -> bool:
        return self.api.base_url == "http+docker://localnpipe"

    @property
    def is_local(self) -> bool:
        return self.is_named_pipe or self.api.base_url == "http+docker://localhost"


def connect(seconds: int) -> Engine:
    """Connects to the engine. The caller closes its `api`. Raises CannotStart."""
    address = _address()
    if address.startswith("ssh://") and not importlib.util.find_spec("paramiko"):
        raise CannotStart("An engine at an ssh:// address needs paramiko. Run: pip install 'docker[ssh]'")
    if address.startswith("unix:///") and sys.platform != "win32":
        _knock(address.removeprefix("unix://"))
    import docker

    environment = {**os.environ, "DOCKER_HOST": address} if address.startswith("unix://") else None
    # The SDK passes on whatever its transports raise: paramiko's errors, and Windows's.
    with explained("reach the Docker engine", _REMEDY, Exception), contextlib.ExitStack() as undo:
        # The SDK would ask /version, for which an engine starts several programs. A ping tells as much.
        api = docker.from_env(timeout=seconds, environment=environment, version="1.41").api
        undo.callback(api.close)
        reply = api.get(f"{api.base_url}/_ping", timeout=seconds)
        reply.raise_for_status()
        api._version = reply.headers.get("Api-Version") or api.version(api_version=False)["ApiVersion"]  # type: ignore[attr-defined]
        undo.pop_all()
    return Engine(api, is_podman="Libpod-Api-Version" in reply.headers, address=address)


def _knock(path: str) -> None:
    """Tries the engine's socket without importing the SDK.

    So "auto" quickly passes over an engine that is off, or closed to this user.
    """
    try:
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(1)
            line.connect(path)
    except (PermissionError, FileNotFoundError, ConnectionRefusedError) as error:
        raise _cannot("reach the Docker engine", error, _REMEDY) from error
    except OSError:
        pass  # it is busy, and the SDK has more patience


def _address() -> str:
    """What the user chose for Docker, or else the first socket that exists. Empty for the SDK's default."""
    if chosen := os.environ.get("DOCKER_HOST") or _context_address():
        return chosen
    if sys.platform == "win32":  # Podman serves Docker's pipe too
        return ""
    sockets = [_DOCKER_SOCKET]
    if (podman := os.environ.get("CONTAINER_HOST", "")).startswith("unix://"):
        sockets.append(podman.removeprefix("unix://"))
    own = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    sockets += [f"{own}/docker.sock", f"{own}/podman/podman.sock", _ROOT_PODMAN_SOCKET]
    if sys.platform == "darwin" and (temporary := os.environ.get("TMPDIR")):
        sockets.append(os.path.join(temporary, "podman/podman-machine-default-api.sock"))
    if present := [path for path in sockets if os.path.exists(path)]:
        return "unix://" + next((path for path in present if os.access(path, os.W_OK)), present[0])
    if shutil.which("podman"):
        start = "podman machine start"
        if sys.platform == "linux":
            start = f"systemctl {'--user ' if os.getuid() else ''}enable --now podman.socket"
        raise CannotStart(f"No Docker engine was found, and Podman's socket is off. Run: {start}")
    raise CannotStart(f"No Docker engine was found. {_REMEDY}")


def _context_address() -> str:
    folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    if not os.path.exists(os.path.join(folder, "contexts")):
        return ""  # importing the SDK takes longer than a sandbox's start
    from docker.context import ContextAPI

    with explained("read Docker's context", "Choose one with: docker context use"):
        address = str(ContextAPI.kwargs_from_context().get("base_url") or "")
    return "" if address.endswith(f"://{_DOCKER_SOCKET}") else address


@contextlib.contextmanager
def explained(action: str, remedy: str = "", *also: type[Exception]) -> Iterator[None]:
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    unrelated = sys.exception()  # what the caller was handling already
    expected: tuple[type[Exception], ...] = (DockerException, HTTPError, OSError, *also)
    try:
        yield
    except expected as error:
        cause: BaseException = error
        while (
            not getattr(cause, "explanation", None)
            and (inner := cause.__context__)
            and inner is not unrelated
        ):
            cause = inner
        raise _cannot(action, cause, remedy) from error


def _cannot(action: str, cause: BaseException, remedy: str) -> SandboxError:
    if isinstance(cause, PermissionError):
        remedy = "Join the group `docker`, or use rootless Docker."
    detail = printable(str(getattr(cause, "explanation", None) or cause))
    return CannotStart(f"Cannot {action}: {detail}. {remedy}".strip())
