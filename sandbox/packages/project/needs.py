"""What a project's files ask for, sorted into what is fetched, what is its own, and what is passed over."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from packaging.requirements import Requirement

from ..requirements import canonical, checked_with_markers
from .files import BadProject, ProjectFiles

FOR_TESTS = ("test", "tests", "testing", "dev", "develop", "development")  # names of groups and extras
PROJECT_URI = "file:///${PROJECT_ROOT}"
_TOP = re.compile(rf"(?:{re.escape(PROJECT_URI)}|\{{root:uri\}})(?=/|$)|file:(?!/)")
_PATH = re.compile(r"(?P<path>[^\[;#]*?)(?:#egg=[\w.-]+)?(?:\[(?P<extras>[^\]]*)\])? *(?:;.*)?")
_ADDRESS = re.compile(r"[.~/\\{]|[\w+.-]+:|[\w.-]+/|\S+\.(whl|zip|tar\.gz)$")


@dataclass
class Needs:
    """Collects a project's requirements as its files are read."""

    files: ProjectFiles
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    folders: list[tuple[str, set[str]]] = field(default_factory=list)  # packages within it, and their extras
    places: dict[str, str] = field(default_factory=dict)  # by name, where a package is said to come from
    notes: list[str] = field(default_factory=list)
    essential: set[str] = field(default_factory=set)  # the requirements without which it cannot run at all

    @contextlib.contextmanager
    def adding_essentials(self) -> Iterator[None]:
        before = len(self.requirements)
        yield
        self.essential.update(map(str, self.requirements[before:]))

    def add(self, text: str, where: str, folder: str = ".") -> None:
        """Takes a requirement, or a path from `folder`. Raises BadProject."""
        text = re.sub(r"^(-e|--editable)[ =]*", "", text.strip())
        named = re.fullmatch(r"([\w.-]+) *(\[[^\]]*\])? *@ *([^\s;]+).*", text)
        if named:
            self.places[canonical(named[1])] = self.place(named[3], folder)
            self.requirements.append(_parsed(named[1] + (named[2] or ""), where))
        elif not _ADDRESS.match(text):
            self.requirements.append(_parsed(text, where))
        elif (path := _PATH.fullmatch(text)) and (place := self.place(path["path"], folder)):
            self.folders.append((place, set(re.findall(r"[\w.-]+", path["extras"] or ""))))
        else:
            self.leave_out(f"A requirement in {where}")

    def constrain(self, text: str, where: str) -> None:
        if "@" not in text and not _ADDRESS.match(text):
            constraint = _parsed(text, where)
            constraint.extras = set()
            self.constraints.append(str(constraint))

    def place(self, address: str, folder: str) -> str:
        """The project's folder that an address or a path leads to, if that holds a package, or else ""."""
        if top := _TOP.match(address):
            folder = "." if address.startswith(PROJECT_URI) else folder
            address = f"./{unquote(address[top.end() :].partition('#')[0])}"
        place = posixpath.normpath(posixpath.join(folder, address))
        is_package = any(
            f"{place}/{name}" in self.files for name in ("pyproject.toml", "setup.py", "setup.cfg")
        )
        return place if is_package else ""

    def leave_out(self, what: str) -> None:
        self.notes.append(f"{what} is not installed, as the project would take it from an address or a file.")

    def pass_over_index(self, where: str) -> None:
        self.notes.append(
            f"The index that {where} names is not used. Only the user's own settings choose one."
        )


def _parsed(text: str, where: str) -> Requirement:
    try:
        return Requirement(*checked_with_markers([text]))
    except ValueError:
        raise BadProject(where, f"{text[:100]!r} is not a requirement") from None
