"""Fetches wheels for a guest's Python, with uv. Nothing is built, so no package's code runs on the host."""

import csv
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import PackageError
from ..guest.libraries import ADDED
from ..text import printable
from . import indexes
from .requirements import canonical, name_of

_log = logging.getLogger("sandcell")


def unpack(
    wanted: Sequence[str], present: Mapping[str, str], target: Sequence[str], folder: Path
) -> dict[str, str]:
    """Fills `folder` with what is wanted and what that needs. Raises PackageError.

    `present` has the versions that the guest has already; those that will do are returned, and not fetched.
    `target` is uv's options for the guest's Python, or nothing for the host's.
    """
    _log.warning("Fetching %s; this happens once.", ", ".join(wanted))
    # An empty folder to run in: uv takes settings, and even a Python, from the one that it finds itself in.
    with tempfile.TemporaryDirectory(prefix="sandcell-") as scratch:
        asked, pinned = Path(scratch, "asked.txt"), Path(scratch, "pinned.txt")
        asked.write_text("\n".join(wanted))
        names = set(map(name_of, wanted))
        # uv keeps the versions that its output file holds, where it can.
        known = (f"{name}=={version}" for name, version in present.items() if name not in names)
        pinned.write_text(
            "\n".join(filter(re.compile(r"[\w-]+==\d+(\.\d+)*(\.?(post|rc)\d+)?").fullmatch, known))
        )
        _uv(["compile", asked.name, "--output-file", pinned.name, *target], scratch, wanted)
        pins = dict(re.findall(r"^([\w.-]+)==([\w.+!]+)", pinned.read_text("utf-8"), re.MULTILINE))
        borrowed = {name: pin for name, pin in pins.items() if name not in names and present.get(name) == pin}
        asked.write_text("\n".join(f"{name}=={pin}" for name, pin in pins.items() if name not in borrowed))
        placing = ["--no-deps", "--target", str(folder), "--link-mode", "copy"]
        _uv(["install", "--requirement", asked.name, *placing, *target], scratch, wanted)
    (folder / ADDED).unlink(missing_ok=True)
    (folder / ADDED).write_text("".join(f"{name} {pin}\n" for name, pin in _modules(folder, names)), "utf-8")
    return borrowed


def _uv(arguments: list[str], scratch: str, wanted: Sequence[str]) -> None:
    from uv import find_uv_bin

    options, environment = indexes.for_uv()
    # These would have it import what it has fetched, or write outside the folder.
    environment |= {"UV_COMPILE_BYTECODE": "0", "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}
    try:
        command = [find_uv_bin(), "pip", *arguments, "--only-binary", ":all:", "--python", sys.executable]
        ended = subprocess.run(
            [*command, "--quiet", *options],
            cwd=scratch,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise PackageError(f"Cannot start uv, which fetches packages: {error}") from None
    if ended.returncode:
        said = " ".join(re.sub("[×╰─▶├│]", " ", ended.stderr.decode(errors="replace")).split())
        said = re.sub(r"(?<=://)[^/@\s]+@", "", said.partition(" hint: ")[0].removeprefix("error: "))[:700]
        is_source = re.search("no (usable )?wheels|building from source is disabled", said, re.IGNORECASE)
        why = " Only wheels are taken, as building a package would run its code on this machine."
        raise PackageError(f"Cannot fetch {', '.join(wanted)}. {printable(said)}{why * bool(is_source)}")


def _modules(folder: Path, names: set[str]) -> list[tuple[str, str]]:
    """What the named distributions give to import, each with its version."""
    found: dict[str, str] = {}
    for record in folder.glob("*.dist-info/RECORD"):
        name, _, version = record.parent.stem.partition("-")
        if canonical(name) in names:
            with record.open(encoding="utf-8", errors="replace", newline="") as lines:
                paths = [row[0] for row in csv.reader(lines) if row and row[0].endswith((".py", ".so"))]
            tops = {re.split("[/.]", path)[0] for path in paths} - {
                "bin",
                "test",
                "tests",
                "docs",
                "examples",
            }
            found |= {top: version for top in tops if top.isidentifier() and not top.startswith("_")}
    return sorted(found.items())
