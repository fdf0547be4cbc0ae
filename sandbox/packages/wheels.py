"""Fetches wheels for a guest's Python. What has none is built in a sandbox, so no code runs on the host."""

import contextlib
import csv
import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import PackageError
from ..guest.libraries import ADDED, NOTES
from .environments import BuildFailed, TargetPython, Wanted
from .requirements import canonical, name_of
from .sources import WheelSources
from .uv import NoSolution, NoWheel, Uv, UvFailed

_RELEASE = re.compile(r"[\w-]+==\d+(\.\d+)*(\.?(post|rc)\d+)?")
_FOR_GOOD = NoSolution, BuildFailed  # failures that another try would meet again
_log = logging.getLogger("sandcell")


def unpack(wanted: Wanted, target: TargetPython, folder: Path) -> dict[str, str]:
    """Fills `folder` with what is wanted and what that needs. Raises PackageError.

    Returns the versions that the target has already and that will do. Those are not fetched.
    """
    wanted.require_plain()
    folder.mkdir(parents=True)
    if not wanted.requirements:
        return {}
    _log.warning("Fetching %s; this happens once.", wanted)
    names = set(map(name_of, wanted.requirements))
    present = {n: version for n, version in target.present.items() if wanted.may_borrow and n not in names}
    with tempfile.TemporaryDirectory(prefix="sandcell-") as scratch:
        uv = Uv(Path(scratch), target.options)
        try:
            resolver = _Resolver(uv, wanted, target, present)
            pins = resolver.resolve()
            borrowed = {name: pin for name, pin in pins.items() if present.get(name) == pin}
            uv.install({n: pin for n, pin in pins.items() if n not in (*borrowed, *wanted.provided)}, folder)
        except (UvFailed, BuildFailed) as error:
            raise PackageError(f"Cannot fetch {wanted}. {error}") from None
    modules = [f"{name} {pin}" for name, pin in _modules(folder, names)]
    for name, lines in (ADDED, modules), (NOTES, resolver.notes):
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text("".join(f"{' '.join(line.split())}\n" for line in lines), "utf-8")
    return borrowed


class _Resolver:
    """Chooses versions, and has each package built that turns out to have no wheel."""

    def __init__(self, uv: Uv, wanted: Wanted, target: TargetPython, present: dict[str, str]) -> None:
        self._uv = uv
        self._wanted = wanted
        self.notes: list[str] = []  # of what the project asks for and does not get
        self._sources = WheelSources(uv, wanted.locked, target)
        known = filter(_RELEASE.fullmatch, (f"{name}=={version}" for name, version in present.items()))
        self._preferred = [*wanted.locked, *known]

    def resolve(self) -> dict[str, str]:
        """Returns each package's version. A development tool that cannot be had is left out."""
        wanted = self._wanted
        with contextlib.suppress(*(_FOR_GOOD if wanted.optional else ())):
            return self._closest(wanted.requirements)
        taken = [each for each in wanted.requirements if each not in wanted.optional]
        self._within(taken, [])
        for each in wanted.optional:
            try:
                self._within([*taken, each], [])
                taken.append(each)
            except _FOR_GOOD as error:
                self.notes.append(f"{each} is left out. {error}")
        return self._closest(taken)

    def _closest(self, requirements: list[str]) -> dict[str, str]:
        """Returns the locked versions, or else the newest, if those can be had."""
        exact = self._wanted.locked
        if not exact:  # uv would go back to any release, however old, for which all has wheels
            exact = [f"{name}=={pin}" for name, pin in self._within(requirements, [], "--no-deps").items()]
        try:
            return self._within(requirements, exact)
        except _FOR_GOOD as error:
            pins = self._within(requirements, [])
            differing = _differing(exact, pins)
            note = f"Other versions were taken for {differing}. {error}"
            if differing and self._wanted.locked:
                self.notes.append(note)
            elif differing and isinstance(error, BuildFailed):  # they are still what was asked for
                _log.warning("%s", note)
            return pins

    def _within(self, requirements: list[str], exact: list[str], *options: str) -> dict[str, str]:
        while True:
            try:
                return self._uv.resolve(
                    requirements, [*self._wanted.constraints, *exact], self._preferred, *options
                )
            except NoWheel as lack:
                if not self._sources.add_wheel(lack):
                    raise


def _differing(exact: Sequence[str], pins: dict[str, str]) -> str:
    kept = {
        name_of(each) for each in exact if each.partition(";")[0].endswith(f"=={pins.get(name_of(each))}")
    }
    names = sorted(pins.keys() & set(map(name_of, exact)) - kept)
    return ", ".join(f"{name} ({pins[name]})" for name in names)


def _modules(folder: Path, names: set[str]) -> list[tuple[str, str]]:
    """Lists what the named distributions give to import, each with its version."""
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
