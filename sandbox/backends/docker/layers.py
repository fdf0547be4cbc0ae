"""Packages for the docker backend: a layer on top of the image, which a remote engine can hold as well."""

import contextlib
import json
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...errors import PackageError
from ...packages.cache import digest
from ...packages.requirements import canonical, checked
from ..jail import PACKAGES
from .engine import Engine

REPOSITORY = "sandcell-packages"
_FACTS = """
import importlib.metadata, json, os, platform, sys
found = list(importlib.metadata.distributions())
present = {each.name: each.version for each in reversed(found) if each.name}
print(json.dumps([sys.version_info[:2], os.uname().machine, platform.libc_ver(), present]))
"""
_COMPILE = f"import compileall as c, re; c.compile_dir({PACKAGES!r}, rx=re.compile('/tests/'), workers=4)"
_GLIBC_MINORS = (17, 28, *range(31, 41))  # those that uv has a platform for
_NOBODY = "65534:65534"
_SECONDS = 600


def image_with(engine: Engine, image: str, packages: Sequence[str]) -> str:
    """The name of `image` with these packages in PACKAGES. Raises PackageError, or the SDK's errors."""
    from docker.errors import ImageNotFound

    api: Any = engine.api
    wanted, base = checked(packages), api.inspect_image(image)["Id"]
    tag = f"{REPOSITORY}:{digest(wanted, base)}"
    with contextlib.suppress(ImageNotFound):
        api.inspect_image(tag)
        return tag
    usual, api.timeout = api.timeout, _SECONDS
    try:
        _build(api, base, wanted, tag)
    finally:
        api.timeout = usual
    return tag


def _build(api: Any, base: str, wanted: list[str], tag: str) -> None:
    from ...packages.wheels import unpack

    target, present = _facts(api, base)
    with tempfile.TemporaryDirectory(prefix="sandcell-") as scratch, tempfile.TemporaryFile() as packed:
        unpack(wanted, present, target, Path(scratch, "lib"))
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(Path(scratch, "lib"), PACKAGES.lstrip("/"), filter=_for_anyone)
        packed.seek(0)
        # The sandbox cannot write bytecode. Compiling runs nothing, and a file that fails is left as source.
        with _container(api, base, ["-S", "-c", _COMPILE], user="0:0") as container:
            api.put_archive(container, "/", packed)
            _run(api, container)
            # The variable is for a Python that a snippet starts.
            api.commit(container, *tag.split(":"), changes=[f"USER {_NOBODY}", f"ENV PYTHONPATH={PACKAGES}"])


@contextlib.contextmanager
def _container(api: Any, image: str, arguments: list[str], user: str) -> Iterator[str]:
    settings = {"NetworkMode": "none", "CapDrop": ["ALL"], "LogConfig": {"Type": "json-file"}}
    request = {"Image": image, "Entrypoint": ["python3", "-I", *arguments], "User": user, "WorkingDir": "/"}
    container = api.create_container_from_config({**request, "HostConfig": settings})["Id"]
    try:
        yield container
    finally:
        api.remove_container(container, force=True, v=True)


def _run(api: Any, container: str) -> None:
    api.start(container)
    api.wait(container, timeout=_SECONDS)


def _for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whatever the host's umask, and on Windows, which has no such modes."""
    entry.mode, entry.uid, entry.gid, entry.uname, entry.gname = 0o755, 0, 0, "", ""
    return entry


def _facts(api: Any, base: str) -> tuple[list[str], dict[str, str]]:
    """uv's options for the image's Python, and the version of each distribution that it has."""
    with _container(api, base, ["-c", _FACTS], _NOBODY) as container:
        _run(api, container)
        said = api.logs(container, stderr=False)
    try:
        (major, minor), machine, (library, release), present = json.loads(said)
        platform = "unknown-linux-musl"
        if library == "glibc":
            platform = f"manylinux_2_{max(n for n in _GLIBC_MINORS if n <= int(release.split('.')[1]))}"
        versions = {canonical(name): str(version) for name, version in present.items()}
        return [f"--python-version={major}.{minor}", f"--python-platform={machine}-{platform}"], versions
    except (ValueError, TypeError, LookupError):
        raise PackageError(
            "The image does not say which Python it has. It needs python3, 3.11 or later."
        ) from None
