"""Reads pip's requirements files, and the like list in tox.ini."""

import configparser
import posixpath
import re

from .files import BadProject
from .needs import FOR_TESTS, Needs

_KINDS = "|".join(FOR_TESTS)
_USUAL = re.compile(
    rf"""( (tests?/)?requirements | requirements[-_.]({_KINDS}) | ({_KINDS})[-_.]requirements
         | requirements/(base|common|main|requirements|{_KINDS}) )\.txt""",
    re.VERBOSE,
)
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[ =]*(.+)")
_INDEX = re.compile(r"-[if]|--(index-url|extra-index-url|find-links)")


def read_usual_files(needs: Needs) -> None:
    """Reads the requirements files that have the usual names. Raises BadProject."""
    reader = _RequirementsReader(needs)
    with needs.adding_essentials():
        reader.read("requirements.txt", needs.files.text("requirements.txt"), are_constraints=False)
    for name in filter(_USUAL.fullmatch, needs.files.names()):
        reader.read(name, needs.files.text(name), are_constraints=False)


def read_tox(needs: Needs) -> None:
    """Takes what every one of tox's test environments gets. Raises BadProject."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(needs.files.text("tox.ini"))
    except configparser.Error as error:
        raise BadProject("tox.ini", error) from None
    lines = parser.get("testenv", "deps", fallback="").replace("{toxinidir}/", "").splitlines()
    for_all = (line for line in lines if not re.search(r"[{:]", line))
    _RequirementsReader(needs).read("tox.ini", "\n".join(for_all), are_constraints=False)


class _RequirementsReader:
    """Adds the lines of requirements files to `needs`, and reads each file once."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._seen: set[tuple[str, bool]] = set()

    def read(self, name: str, text: str, are_constraints: bool) -> None:
        if (name, are_constraints) in self._seen:
            return
        self._seen.add((name, are_constraints))
        without_comments = "".join(re.sub(r"(^|\s)#.*", "", line) + "\n" for line in text.splitlines())
        for line in filter(None, map(str.strip, without_comments.replace("\\\n", " ").splitlines())):
            requirement = re.split(r"\s--", line)[0].strip()  # what follows is such as --hash
            if include := _INCLUDE.fullmatch(line):
                self._include(name, include[2], are_constraints or "-c" in include[1])
            elif _INDEX.match(line):
                self._needs.pass_over_index(name)
            elif line.startswith("-") and not line.startswith(("-e", "--editable")):
                continue
            elif are_constraints:
                self._needs.constrain(requirement, name)
            else:
                self._needs.add(requirement, name)

    def _include(self, name: str, written: str, are_constraints: bool) -> None:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), written.strip("'\"")))
        if path in self._needs.files:
            self.read(path, self._needs.files.text(path), are_constraints)
        else:
            self._needs.notes.append(f"{name} includes a file that is not in the project, which is not read.")
