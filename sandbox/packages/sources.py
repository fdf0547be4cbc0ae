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


def add_wheel(uv: Uv, lack: NoWheel, locked: Sequence[str], target: TargetPython) -> bool:
    """Gives uv a wheel for what it lacks. Returns False if there is no new one. Raises PackageError."""
    archive = uv.built.with_name("source")
    if not (version := _download(uv, _choices(lack, locked), target, archive)):
        return False

    def build(folder: Path) -> None:
        logging.getLogger("sandcell").warning("Building %s %s in a sandbox.", lack.name, version)
        try:
            _require_release(target.build(archive, folder).name, lack.name, version)
        except PackageError as error:
            raise BuildFailed(f"{lack.name} {version} has no wheel, and its build failed. {error}") from None

    key = digest(lack.name, hashlib.sha256(archive.read_bytes()).hexdigest(), target.key)
    (wheel,) = kept(cache_folder("wheels") / key, build).glob("*.whl")
    if is_new := not (uv.built / wheel.name).exists():
        shutil.copy(wheel, uv.built)
    return is_new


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
