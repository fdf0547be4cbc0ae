"""The cache of fetched packages, for the backends that run the host's own Python."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import PackageError
from ..guest.libraries import installed
from .requirements import canonical, checked


def folder_for(packages: Sequence[str], site_packages: Sequence[str]) -> str:
    """Holds them, and whatever they need that `site_packages` lack. Raises PackageError."""
    wanted = checked(packages)
    present = {canonical(name): version for name, version in installed(site_packages).items()}
    cache = cache_folder("packages")
    shelf = cache / digest(wanted, sys.implementation.cache_tag, sys.abiflags, os.uname().machine)
    try:
        for note in sorted(shelf.glob("*/borrowed.json")):
            with contextlib.suppress(ValueError):
                if json.loads(note.read_text()).items() <= present.items():
                    return str(note.with_name("lib"))
        return str(_fetch(wanted, present, shelf) / "lib")
    except OSError as error:
        raise PackageError(
            f"Cannot keep packages in {cache}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from None


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def cache_folder(kind: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "sandcell", kind).resolve()


def _fetch(wanted: list[str], present: dict[str, str], shelf: Path) -> Path:
    """Under another name until it is whole, so that no sandbox is ever shown half of it."""
    from .wheels import unpack

    shelf.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=shelf.parent) as scratch:
        library = Path(scratch, "whole", "lib")
        borrowed = unpack(wanted, present, [], library)
        library.with_name("borrowed.json").write_text(json.dumps(borrowed))
        # The sandbox cannot write bytecode. Compiling runs nothing, and a file that fails is left as source.
        compiling = [
            sys.executable,
            "-I",
            "-S",
            "-m",
            "compileall",
            "-qq",
            "-j0",
            "-x",
            "/tests/",
            str(library),
        ]
        subprocess.run(compiling, stdin=subprocess.DEVNULL, capture_output=True)
        shelf.mkdir(exist_ok=True)
        try:
            library.parent.rename(final := shelf / digest(borrowed))
        except OSError:
            if not final.is_dir():  # or another process was quicker
                raise
    return final
