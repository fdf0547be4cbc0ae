"""Packages for the docker backend: a layer on top of the image, which a remote engine can hold as well."""

import contextlib
import inspect
import json
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import PackageError
from ...packages import venvs
from ...packages.cache import digest
from ...packages.environments import Environment, TargetPython, Wanted
from ...packages.requirements import canonical
from ...text import printable
from ..jail import PACKAGES, VENV, Spec
from .engine import Engine

REPOSITORY = "sandcell-packages"
_FACTS = """
import importlib.metadata, json, os, platform, sys
found = list(importlib.metadata.distributions())
present = {each.name: each.version for each in reversed(found) if each.name}
print(json.dumps([sys.version_info[:2], os.uname().machine, platform.libc_ver(), present]))
"""
# The sandbox cannot write bytecode. Compiling runs nothing, and a file that fails is left as source.
_COMPILE = f"import compileall as c, re; c.compile_dir({PACKAGES!r}, rx=re.compile('/tests/'), workers=4)"
_MAKE_VENV = f"""
import json, site
with open("{VENV}.json") as request:
    is_isolated, files, paths = json.load(request)
bases = [] if is_isolated else list(filter(os.path.isdir, site.getsitepackages()))
create({VENV!r}, {VENV!r}, {PACKAGES!r}, bases, files, paths)
"""
_GLIBC_MINORS = (17, 28, *range(31, 41))  # those that uv has a platform for
_NOBODY = "65534:65534"
_SECONDS = 600
_BASE_LABEL = "sandcell.base"  # the id of the image that the packages were fetched for
_MAX_VENVS = 8  # on one layer of packages
_GRACE_SECONDS = 600  # a layer that is newer may be about to get its container
_known_facts: dict[str, bytes] = {}  # what _FACTS has printed, by the image's id


def image_with(engine: Engine, image: str, wanted: Wanted, spec: Spec) -> str:
    """Returns the name of `image` with PACKAGES and VENV filled. Raises PackageError or the SDK's errors."""
    api: Any = engine.api
    base = api.inspect_image(image)["Id"]
    environment = spec.python_environment or Environment(is_isolated=False)
    own = [environment.is_isolated, dict(environment.files), list(environment.paths)]
    with_packages = f"{REPOSITORY}:{digest(wanted.key, base)}"
    # In a layer of its own, as a project's version changes far more often than its packages.
    with_venv = f"{REPOSITORY}:{digest(with_packages, venvs.FORMAT, own)}"
    if _exists(api, with_venv):
        return with_venv
    usual = api.timeout
    api.timeout = _SECONDS
    try:
        with tempfile.TemporaryDirectory(prefix="sandcell-") as scratch:
            if not _exists(api, with_packages):
                from ...packages.wheels import unpack

                unpack(wanted, _target(api, base, spec), library := Path(scratch, "lib"))
                _build(api, base, library, PACKAGES, ["-S", "-c", _COMPILE], base, with_packages)
            (request := Path(scratch, "request")).write_text(json.dumps(own))
            code = inspect.getsource(venvs) + _MAKE_VENV
            _build(api, with_packages, request, f"{VENV}.json", ["-c", code], base, with_venv)
            _remove_stale(api, base, with_packages, with_venv)
    finally:
        api.timeout = usual
    return with_venv


def _remove_stale(api: Any, base: str, with_packages: str, with_venv: str) -> None:
    """Removes the layers on images that have been replaced, and the older environments on these packages.

    One that is wanted again is made again.
    """
    from docker.errors import APIError

    images = sorted(api.images(), key=lambda each: each["Created"], reverse=True)
    layers = [each for each in images if _BASE_LABEL in (each["Labels"] or {})]
    parent = api.inspect_image(with_packages)["Id"]
    bases = {base, *(each["Id"] for each in images if set(each["RepoTags"] or ()) - {"<none>:<none>"})}
    others = [each for each in layers if with_venv not in (each["RepoTags"] or ())]
    stale = [each for each in others if each["Labels"][_BASE_LABEL] not in bases]
    stale += [each for each in others if each["ParentId"] == parent][_MAX_VENVS - 1 :]
    for each in stale:
        tags = [tag for tag in each["RepoTags"] or () if tag.startswith(f"{REPOSITORY}:")]
        if tags and each["Created"] <= images[0]["Created"] - _GRACE_SECONDS:
            with contextlib.suppress(APIError):  # a sandbox is using it, or another process was quicker
                api.remove_image(tags[0])


def _exists(api: Any, tag: str) -> bool:
    from docker.errors import ImageNotFound

    with contextlib.suppress(ImageNotFound):
        return bool(api.inspect_image(tag))
    return False


def _build(
    api: Any, parent: str, source: Path, place: str, arguments: list[str], base: str, tag: str
) -> None:
    """Makes an image of `parent`, with `source` put in and then Python run with the arguments."""
    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(source, place.lstrip("/"), filter=_for_anyone)
        packed.seek(0)
        with _container(api, parent, arguments, user="0:0") as container:
            api.put_archive(container, "/", packed)
            if _run(api, container):
                said = api.logs(container).decode(errors="replace").strip().rpartition("\n")[2]
                raise PackageError(f"Cannot add the packages to the image: {printable(said[:300])}")
            api.commit(container, *tag.split(":"), changes=[f"USER {_NOBODY}", f"LABEL {_BASE_LABEL}={base}"])


@contextlib.contextmanager
def _container(api: Any, image: str, arguments: list[str], user: str) -> Iterator[str]:
    settings = {"NetworkMode": "none", "CapDrop": ["ALL"], "LogConfig": {"Type": "json-file"}}
    request = {"Image": image, "Entrypoint": ["python3", "-I", *arguments], "User": user, "WorkingDir": "/"}
    container = api.create_container_from_config({**request, "HostConfig": settings})["Id"]
    try:
        yield container
    finally:
        api.remove_container(container, force=True, v=True)


def _run(api: Any, container: str) -> int:
    api.start(container)
    return int(api.wait(container, timeout=_SECONDS)["StatusCode"])


def _for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Makes an entry readable by any user, whatever the host's umask. Windows has no such modes."""
    entry.mode = 0o755
    entry.uid = 0
    entry.gid = 0
    entry.uname = ""
    entry.gname = ""
    return entry


def _target(api: Any, base: str, spec: Spec) -> TargetPython:
    """Asks the image about its Python."""
    if not (said := _known_facts.get(base)):
        with _container(api, base, ["-c", _FACTS], _NOBODY) as container:
            _run(api, container)
            said = _known_facts[base] = api.logs(container, stderr=False)
    try:
        (major, minor), machine, (library, release), present = json.loads(said)
        platform = "unknown-linux-musl"
        if library == "glibc":
            platform = f"manylinux_2_{max(n for n in _GLIBC_MINORS if n <= int(release.split('.')[1]))}"
        versions = {canonical(name): str(version) for name, version in present.items()}
        options = [f"--python-version={major}.{minor}", f"--python-platform={machine}-{platform}"]
        return TargetPython((major, minor), [base], spec.builder_on("docker"), versions, options)
    except (ValueError, TypeError, LookupError):
        raise PackageError(
            "The image does not say which Python it has. It needs python3, 3.11 or later."
        ) from None
