"""Builds a package inside a sandbox that is thrown away. It has no network, and nothing of the user's."""

import contextlib
import dataclasses
import io
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import backends
from ..backends.jail import Spec
from ..limits import Limits
from ..packages.environments import BuildFailed, Environment
from ..packages.hooks import call_backend
from ..packages.project.files import parse_toml, table, texts
from ..packages.requirements import checked_with_markers
from ..text import printable
from . import helpers, system_parts
from .connection import Connection
from .observation import is_plain_path
from .transfer import Transfer

Start = Callable[[Spec], Connection]
_LIMITS = Limits(timeout=900, memory_mb=4096, processes=256, disk_mb=4096)
_LEGACY = {"requires": ["setuptools>=40.8.0"], "build-backend": "setuptools.build_meta:__legacy__"}
_DEEPEST = 4  # builds of what another build needs
_LARGEST = 256 << 20


class Built(NamedTuple):
    """What a build says that it made. None of it deserves trust."""

    filename: str
    wheel: bytes
    is_editable: bool
    made: dict[str, bytes]  # the files that it added to the source
    workspace: str
    python: str  # its version


@dataclasses.dataclass(frozen=True)
class BuildJob:
    kind: Literal["wheel", "editable"]
    path: str  # in the workspace, of a folder or an archive
    pyproject: dict[str, Any]
    copy_in: Callable[[Transfer], object]
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)


def spec_for_builds(spec: Spec) -> Spec:
    """Returns a new spec with the Python of `spec`, and none of its mounts, functions or network."""
    if spec.build_depth >= _DEEPEST:
        raise BuildFailed("Too many packages with no wheel need each other to be built.")
    limits = dataclasses.replace(_LIMITS, disk_mb=max(_LIMITS.disk_mb, spec.limits.disk_mb))
    depth = spec.build_depth + 1
    return Spec(limits, [], spec.image, spec.runtime, [], {}, builder=spec.builder, build_depth=depth)


def build_archive(backend: str, spec: Spec, archive: Path, folder: Path) -> Path:
    """Builds a source archive on this machine, and puts the wheel in `folder`. Raises SandboxError."""
    data = archive.read_bytes()
    job = BuildJob("wheel", "source", _pyproject_in(data), lambda files: files.write("source", data))
    built = build(job, spec_for_builds(spec), lambda each: Connection(backend, each, backends.launch))
    (path := folder / built.filename).write_bytes(built.wheel)
    return path


def build(job: BuildJob, spec: Spec, start: Start) -> Built:
    """Builds a package. Raises BuildFailed, or another SandboxError if no sandbox starts."""
    system = _LEGACY | table(job.pyproject, "build-system")
    requires = texts(system["requires"], "pyproject.toml")
    if "build-backend" not in table(job.pyproject, "build-system"):
        requires = [*requires, *_LEGACY["requires"]]
    backend = system["build-backend"], texts(system.get("backend-path"), "pyproject.toml")
    for _ in range(3):  # the backend may ask for more, once it runs
        guest = start(dataclasses.replace(spec, python_environment=_environment(requires)))
        with contextlib.closing(guest):
            try:
                job.copy_in(guest.files)
                arguments = job.path, *backend, job.kind, requires, dict(job.variables)
                match helpers.run_helper(guest, spec.limits, call_backend, arguments, in_session=False):
                    case {"requires": list(more)}:
                        requires = [*requires, *map(str, more)]
                    case {
                        "wheel": str(path),
                        "made": str(made),
                        "is_editable": bool(is_editable),
                        "python": str(python),
                    }:
                        wheel, files = (guest.files.read_whole(each) for each in (path, made))
                        name = _wheel_name(path)
                        return Built(name, wheel, is_editable, unzipped(files), guest.workspace, python[:20])
                    case {"log": str(log)}:
                        lines = "\n".join(log.strip().splitlines()[-8:])[-1200:]
                        advice = system_parts.advice(log)
                        raise BuildFailed(printable(f"{advice} Its output ends:\n{lines}".strip()))
            except OSError as error:
                raise BuildFailed(printable(str(error))) from None
    raise BuildFailed("Its build backend keeps asking for more packages.")


def unzipped(data: bytes) -> dict[str, bytes]:
    """The files of a zip that a sandbox made, by their plain relative paths. Raises BuildFailed."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = [each for each in archive.infolist() if is_plain_path(each.filename)]
            kinds = {each.compress_type for each in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
            if kinds or sum(each.file_size for each in entries) > _LARGEST:
                raise BuildFailed(f"What it made is larger than {_LARGEST >> 20} MB, or oddly packed.")
            return {each.filename: archive.open(each).read(each.file_size) for each in entries}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise BuildFailed(f"What it made cannot be read: {printable(str(error)[:200])}") from None


def _environment(requires: list[str]) -> Environment:
    try:
        return Environment(requirements=checked_with_markers(requires))
    except ValueError as error:
        raise BuildFailed(f"Its build needs what cannot be fetched: {printable(str(error)[:300])}") from None


def _wheel_name(path: str) -> str:
    name = posixpath.basename(path)
    if not name.endswith(".whl") or not all(char.isalnum() or char in "._-+!" for char in name):
        raise BuildFailed(f"It made {printable(name[:100])}, which is not a wheel's name.")
    return name


def _pyproject_in(data: bytes) -> dict[str, Any]:
    """Reads that one file of a source archive. Nothing is unpacked on the host."""

    def is_it(name: str) -> bool:
        return posixpath.normpath(name).split("/")[1:] == ["pyproject.toml"]

    text = b""
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            with zipfile.ZipFile(io.BytesIO(data)) as packed:
                for name in filter(is_it, packed.namelist()):
                    text = packed.open(name).read(1 << 20)
        else:
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                for entry in (each for each in archive if each.isfile() and is_it(each.name)):
                    text = file.read(1 << 20) if (file := archive.extractfile(entry)) else b""
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError):
        raise BuildFailed("Its source archive is damaged.") from None
    return parse_toml(text.decode("utf-8-sig", errors="replace"), "pyproject.toml")
