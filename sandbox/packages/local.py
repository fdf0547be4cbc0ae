"""Packages for the backends that run the host's own Python: their folder, and a virtual environment."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..guest.libraries import installed
from . import venvs
from .cache import cache_folder, digest, explained, kept
from .environments import Builder, Environment, TargetPython, Wanted
from .requirements import canonical


def host_target(site_packages: Sequence[str], build: Builder) -> TargetPython:
    """The host's own Python, as the backends that run it show it."""
    present = {canonical(name): version for name, version in installed(site_packages).items()}
    key = sys.implementation.cache_tag, sys.abiflags, os.uname().machine
    return TargetPython(sys.version_info[:2], key, build, present)


def library_for(wanted: Wanted, target: TargetPython) -> Path:
    """A folder for `sys.path` with what is wanted, and what it needs. Raises PackageError."""
    shelf = cache_folder("packages") / digest(wanted.key, *target.key)
    with explained():
        for note in sorted(shelf.glob("[!.]*/borrowed.json")):
            with contextlib.suppress(ValueError):
                if json.loads(note.read_text()).items() <= target.present.items():
                    return note.with_name("lib")
    present = target.present if wanted.may_borrow else {}
    return kept(shelf / digest(present), lambda folder: _fetch(wanted, target, folder)) / "lib"


def venv_for(library: Path, environment: Environment | None, site_packages: Sequence[str]) -> Path:
    """A virtual environment of the host's Python that leads to `library`. Raises PackageError.

    Its Python would run the packages' `.pth` files, so it must only ever be started in a sandbox.
    """
    bases = [] if environment and environment.is_isolated else list(site_packages)
    files = dict(environment.files) if environment else {}
    paths = list(environment.paths) if environment else []
    key = digest(venvs.FORMAT, sys.executable, str(library), bases, installed(bases), files, paths)
    final = cache_folder("packages") / "venvs" / key
    return kept(
        final, lambda folder: venvs.create(str(folder), str(final), str(library), bases, files, paths)
    )


def _fetch(wanted: Wanted, target: TargetPython, folder: Path) -> None:
    from .wheels import unpack

    borrowed = unpack(wanted, target, library := folder / "lib")
    (folder / "borrowed.json").write_text(json.dumps(borrowed))
    # The sandbox cannot write bytecode. Compiling runs nothing, and a file that fails is left as source.
    compiling = [sys.executable, "-I", "-S", "-m", "compileall", "-qq", "-j0", "-x", "/tests/", str(library)]
    subprocess.run(compiling, stdin=subprocess.DEVNULL, capture_output=True)
