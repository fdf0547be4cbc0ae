"""Turns a package that has no wheel into one, and keeps that for the next time."""

import hashlib
import json
import logging
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from ..errors import PackageError
from ..text import printable
from .cache import cache_folder, digest, kept
from .environments import BuildFailed, TargetPython
from .requirements import name_of
from .uv import NoWheel, Uv, without_passwords

_MAX_BUILDS = 60


class WheelSources:
    """Supplies the wheels that one resolution lacks."""

    def __init__(self, uv: Uv, locked: Sequence[str], target: TargetPython) -> None:
        self._uv = uv
        self._locked = locked
        self._target = target
        self._tried: dict[str, BuildFailed | None] = {}

    def add_wheel(self, lack: NoWheel) -> bool:
        """Gives uv a wheel for what it lacks. Returns False if there is no new one. Raises PackageError."""
        archive = self._uv.built.with_name("source")
        if not (version := _download(self._uv, _choices(lack, self._locked), self._target, archive)):
            return False
        key = digest(lack.name, hashlib.sha256(archive.read_bytes()).hexdigest(), self._target.key)
        if failure := self._tried.get(key):
            raise failure
        if key in self._tried or len(self._tried) >= _MAX_BUILDS:
            return False
        self._tried[key] = None

        def build(folder: Path) -> None:
            logging.getLogger("sandcell").warning("Building %s %s in a sandbox.", lack.name, version)
            try:
                _require_release(self._target.build(archive, folder).name, lack.name, version)
            except PackageError as error:
                failure = BuildFailed(f"{lack.name} {version} has no wheel, and its build failed. {error}")
                self._tried[key] = failure
                raise failure from None

        for wheel in kept(cache_folder("wheels") / key, build).glob("*.whl"):
            shutil.copy(wheel, self._uv.built)
        return True


def _choices(lack: NoWheel, locked: Sequence[str]) -> list[str]:
    """The requirements to look for, the best first."""
    pins = [
        pin.version for each in locked if name_of(each) == lack.name for pin in Requirement(each).specifier
    ]
    fitting = [f"=={pin}" for pin in pins if any(pin in SpecifierSet(each) for each in lack.ranges)]
    return [lack.name + versions for versions in (*fitting, *reversed(lack.ranges))]


def _download(uv: Uv, choices: list[str], target: TargetPython, path: Path) -> Version | None:
    request = {"sources": uv.sources(), "choices": choices, "python": target.version, "path": str(path)}
    ended = subprocess.run(
        [sys.executable, "-P", str(Path(__file__).with_name("download.py"))],
        input=json.dumps(request).encode(),
        capture_output=True,
        cwd=path.parent,
        env=uv.environment,
    )
    if ended.returncode:
        reason = without_passwords(ended.stderr.decode(errors="replace").strip()[-2000:])
        raise PackageError(f"Cannot download {choices[0]}: {reason.splitlines()[-1] if reason else ''}")
    return Version(ended.stdout.decode()) if ended.stdout else None


def _require_release(filename: str, name: str, version: Version) -> None:
    """A build must not put a wheel on offer in another package's name."""
    try:
        built_name, built_version, *_ = parse_wheel_filename(filename)
    except InvalidWheelFilename:
        raise BuildFailed(f"It made {printable(filename)}, which is not a wheel's name.") from None
    if (built_name, built_version.public) != (name, version.public):
        raise BuildFailed(f"It made {printable(filename)}, which is another package or version.")
