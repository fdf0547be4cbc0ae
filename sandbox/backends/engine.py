"""Reaching a Docker engine."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import SandboxError
from ..text import printable

if TYPE_CHECKING:
    from docker import APIClient

DEFAULT_IMAGE = "sandcell-sandbox:latest"
_REMEDY = "Install and start Docker, or set DOCKER_HOST."


def connect(seconds: int) -> "APIClient":
    contexts = os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "contexts")
    signs = os.environ.get("DOCKER_HOST"), os.path.exists("/var/run/docker.sock"), os.path.exists(contexts)
    if sys.platform != "win32" and not any(signs):  # importing the SDK takes longer than a sandbox's start
        raise SandboxError(f"No Docker engine was found. {_REMEDY}")
    import docker

    with explained("reach the Docker engine", _REMEDY):
        return docker.from_env(timeout=seconds).api


@contextlib.contextmanager
def explained(action: str, remedy: str = "") -> Iterator[None]:
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    unrelated = sys.exception()  # what the caller was handling already
    try:
        yield
    except (DockerException, HTTPError, OSError) as error:
        cause: BaseException = error
        while (
            not getattr(cause, "explanation", None)
            and (inner := cause.__context__)
            and inner is not unrelated
        ):
            cause = inner
        if isinstance(cause, PermissionError):
            remedy = "Join the group `docker`, or use rootless Docker."
        detail = printable(str(getattr(cause, "explanation", None) or cause))
        raise SandboxError(f"Cannot {action}: {detail}. {remedy}".strip()) from error
