"""Runs uv so that it builds nothing, and reads no file but those that we write for it."""

import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import PackageError
from ..text import printable
from . import indexes
from .requirements import canonical


class UvFailed(PackageError):
    """uv's own account of why, without passwords."""


class NoSolution(UvFailed):
    """The index has no versions that fit. Another try would not help, as it might with the network."""


class NoWheel(NoSolution):
    """A package is needed that only has source archives, in one of these ranges of versions."""

    name: str
    ranges: list[str]


class Uv:
    """Resolves and fetches packages with uv. Its methods raise PackageError.

    `scratch` must be an empty folder, as uv takes settings, and even a Python, from where it finds itself.
    """

    def __init__(self, scratch: Path, options: Sequence[str]) -> None:
        self._scratch = scratch
        self.built = scratch / "built"  # wheels in here are on offer beside the index's
        self.built.mkdir()
        (scratch / "uv.toml").touch()  # or it would look for settings in the folders above
        index_options, self.environment = indexes.for_uv()
        self._options = [*options, *index_options]
        # These would have it import what it has fetched, or write outside the folder.
        self.environment |= {"UV_COMPILE_BYTECODE": "0", "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}

    def resolve(
        self, requirements: Iterable[str], constraints: Iterable[str], preferred: Iterable[str], *options: str
    ) -> dict[str, str]:
        """Returns the version of each package that is needed, keeping those `preferred` that will do."""
        asked = self._write("asked.txt", requirements)
        bounds = self._write("bounds.txt", constraints)
        pinned = self._write("pinned.txt", preferred)
        self._run("compile", asked, "--constraint", bounds, "--output-file", pinned, *options)
        return dict(re.findall(r"^([\w.-]+)==([\w.+!]+)", self._read(pinned), re.MULTILINE))

    def install(self, pins: dict[str, str], folder: Path) -> None:
        asked = self._write("asked.txt", (f"{name}=={pin}" for name, pin in pins.items()))
        self._run("install", "-r", asked, "--no-deps", "--target", str(folder), "--link-mode", "copy")

    def sources(self) -> list[tuple[str, str]]:
        """Lists where uv looks for packages, in its order: ("index", address) or ("find_links", address)."""
        self.resolve([], [], [], "--emit-index-url", "--emit-find-links")
        lines = [line.partition(" ") for line in self._read("pinned.txt").splitlines()]
        kinds = {"--find-links": "find_links"}
        if "--no-index" not in self._options:
            kinds |= {"--extra-index-url": "index", "--index-url": "index"}
        found = [
            (kind, place) for option, kind in kinds.items() for word, _, place in lines if word == option
        ]
        return [(kind, place) for kind, place in found if place != self.built.name]

    def _write(self, name: str, lines: Iterable[str]) -> str:
        (self._scratch / name).write_text("\n".join(lines), "utf-8")
        return name

    def _read(self, name: str) -> str:
        return (self._scratch / name).read_text("utf-8")

    def _run(self, *arguments: str) -> None:
        from uv import find_uv_bin

        links = ",".join(filter(None, [self.environment.get("UV_FIND_LINKS"), self.built.name]))
        try:
            command = [find_uv_bin(), "pip", *arguments, "--only-binary", ":all:", "--python", sys.executable]
            ended = subprocess.run(
                [*command, "--quiet", *self._options],
                cwd=self._scratch,
                env=self.environment | {"UV_FIND_LINKS": links},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            raise PackageError(f"Cannot start uv, which fetches packages: {error}") from None
        if ended.returncode:
            raise _failure(ended.stderr.decode(errors="replace"))


def without_passwords(text: str) -> str:
    return printable(re.sub(r"(?<=://)[^/@\s]+@", "", text))


def _failure(printed: str) -> UvFailed:
    said = " ".join(re.sub("[×╰─▶├│]", " ", printed).split())
    reason = without_passwords(said.partition(" hint: ")[0].removeprefix("error: "))[:700]
    # uv has no other way to tell which package it is. If its words change, nothing is built.
    if not (hint := re.search(r"Wheels are required for `([\w.-]+)`", said)):
        return NoSolution(reason) if "No solution found" in said else UvFailed(reason)
    error = NoWheel(reason)
    error.name = canonical(hint[1])
    ranges = re.findall(rf" {re.escape(hint[1])}([<>=!][\w.,*+!<>=]+) has no usable wheels", said)
    error.ranges = ranges or [""]
    return error
