"""Packages for the docker backend: a layer on top of the image, which a remote engine can hold as well."""

import io
import json
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..text import printable
from .engine import Engine
from .jail import PACKAGES, PackageError
from .packages import digest
from .requirements import canonical, checked

REPOSITORY = "sandcell-packages"
_FACTS = """
import importlib.metadata, json, os, platform, sys
found = list(importlib.metadata.distributions())
present = {each.name: each.version for each in reversed(found) if each.name}
print(json.dumps([sys.version_info[:2], os.uname().machine, platform.libc_ver(), present]))
"""
_COMPILE = f"import compileall as c, re; c.compile_dir({PACKAGES!r}, rx=re.compile('/tests/'), workers=2)"
_GLIBC_MINORS = (17, 28, *range(31, 41))  # those that uv has a platform for
_SECONDS = 600


def image_with(engine: Engine, image: str, packages: Sequence[str]) -> str:
    """The name of `image` with these packages in PACKAGES. Raises PackageError, or the SDK's errors."""
    from docker.errors import ImageNotFound

    api: Any = engine.api
    wanted, base = checked(packages), api.inspect_image(image)["Id"]
    tag = f"{REPOSITORY}:{digest(wanted, base)}"
    try:
        api.inspect_image(tag)
    except ImageNotFound:
        usual, api.timeout = api.timeout, _SECONDS
        try:
            _build(api, base, wanted, tag)
        finally:
            api.timeout = usual
    return tag


def _build(api: Any, base: str, wanted: list[str], tag: str) -> None:
    from .wheels import unpack

    target, present = _facts(api, base)
    compiling = json.dumps(["python3", "-I", "-S", "-c", _COMPILE])  # it runs none of their code
    steps = [f"FROM {base}", f"COPY lib {PACKAGES}", "USER 0", f"RUN {compiling}", "USER 65534:65534"]
    recipe = "\n".join([*steps, f"ENV PYTHONPATH={PACKAGES}"]).encode()  # for a Python that a snippet starts
    with tempfile.TemporaryDirectory(prefix="sandcell-") as scratch, tempfile.TemporaryFile() as context:
        unpack(wanted, present, target, Path(scratch, "lib"))
        with tarfile.open(fileobj=context, mode="w") as archive:
            archive.add(Path(scratch, "lib"), "lib", filter=_for_anyone)
            (entry := tarfile.TarInfo("Dockerfile")).size = len(recipe)
            archive.addfile(entry, io.BytesIO(recipe))
        context.seek(0)
        options = {"network_mode": "none", "rm": True, "forcerm": True, "use_config_proxy": False}
        for event in api.build(fileobj=context, custom_context=True, tag=tag, decode=True, **options):
            if "error" in event:
                raise PackageError(
                    f"The engine could not add the packages: {printable(event['error'].strip())}"
                )


def _for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whatever the host's umask, and on Windows, which has no such modes."""
    entry.mode, entry.uid, entry.gid, entry.uname, entry.gname = 0o755, 0, 0, "", ""
    return entry


def _facts(api: Any, base: str) -> tuple[list[str], dict[str, str]]:
    """uv's options for the image's Python, and the version of each distribution that it has."""
    settings = {"NetworkMode": "none", "ReadonlyRootfs": True, "CapDrop": ["ALL"]}
    request: dict[str, Any] = {
        "Image": base,
        "Entrypoint": ["python3", "-I", "-c", _FACTS],
        "User": "65534:65534",
    }
    request |= {"WorkingDir": "/", "HostConfig": settings | {"LogConfig": {"Type": "json-file"}}}
    container = api.create_container_from_config(request)["Id"]
    try:
        api.start(container)
        api.wait(container, timeout=60)
        said = api.logs(container, stderr=False)
    finally:
        api.remove_container(container, force=True, v=True)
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
