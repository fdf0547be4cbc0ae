"""Works out a project's environment: all that it declares, and its own packages from the working copy."""

import contextlib
import posixpath
from collections.abc import Callable
from typing import Any

from packaging.requirements import Requirement

from ...errors import PackageError
from ..environments import BuildFailed, Environment
from ..requirements import canonical
from . import pyproject, requirement_files
from .editable import Distribution
from .files import BadProject, ProjectFiles, table, texts
from .locks import locked_versions
from .needs import FOR_TESTS, Needs

# Builds the package in one of the project's folders, inside a sandbox. Raises PackageError.
BuildEditable = Callable[[str], Distribution]


def environment_of(files: ProjectFiles, build: BuildEditable) -> tuple[Environment, list[str]]:
    """Returns the environment, and a note of each thing that was passed over. Raises PackageError."""
    needs = Needs(files, folders=[(".", set(FOR_TESTS))])
    pyproject.read_groups(needs, files.toml("pyproject.toml"))
    requirement_files.read_usual_files(needs)
    own = _OwnPackages(needs, build)
    fetched = own.settle()
    if not any(each.name == "pytest" for each in fetched):
        requirement_files.read_tox(needs)
        fetched = own.settle()
    distributions = list(own.by_folder.values())
    provided = sorted({each.name for each in distributions if each.name})
    environment = Environment(
        requirements=sorted({*map(str, fetched), "pytest"}),
        optional=sorted(set(map(str, fetched)) - needs.essential - {"pytest"}),
        constraints=sorted(set(needs.constraints)),
        locked=locked_versions(files),
        provided=provided,
        files={name: text for each in distributions for name, text in each.files.items()},
        paths=list(dict.fromkeys(path for each in distributions for path in each.paths)),
    )
    return environment, list(dict.fromkeys(needs.notes))


class _OwnPackages:
    """The packages that lie in the project. Each may ask for more of them, or for an extra of its own."""

    def __init__(self, needs: Needs, build: BuildEditable) -> None:
        self._needs = needs
        self._build = build
        self.by_folder: dict[str, Distribution] = {}
        self._taken: set[tuple[str, str]] = set()  # each folder's extras

    def settle(self) -> list[Requirement]:
        """Follows all that is needed so far, and gives what is left to fetch."""
        needs = self._needs
        while True:
            inside = [(needs.places.get(each.name, ""), each.extras) for each in needs.requirements]
            asked = [(folder, extras) for folder, extras in (*needs.folders, *inside) if folder]
            parts = [(folder, canonical(extra)) for folder, extras in asked for extra in ("", *extras)]
            if not (new := [part for part in dict.fromkeys(parts) if part not in self._taken]):
                break
            for folder, extra in new:
                self._take(folder, extra)
        for each in needs.requirements:
            if needs.places.get(each.name) == "":  # the index's package of that name may be a stranger's
                needs.leave_out(each.name)
        return [each for each in needs.requirements if each.name not in needs.places]

    def _take(self, folder: str, extra: str) -> None:
        self._taken.add((folder, extra))
        with contextlib.nullcontext() if extra else self._needs.adding_essentials():
            if folder not in self.by_folder:
                self.by_folder[folder] = self._load(folder)
            distribution = self.by_folder[folder]
            for text in distribution.requirements(extra):
                self._needs.add(text, "dependencies", folder)
        self._needs.places[distribution.name] = folder

    def _load(self, folder: str) -> Distribution:
        files = self._needs.files
        document = files.toml(f"{folder}/pyproject.toml")
        pyproject.read_uv_sources(self._needs, document, folder)
        distribution = self._built(folder, document) or self._as_declared(document)
        self._needs.notes += distribution.notes
        if not distribution.paths and not any(name.endswith(".py") for name in distribution.files):
            source = posixpath.normpath(f"{folder}/src")
            has_source = any(name.startswith(f"{source}/") for name in files.names())
            distribution.paths = [source, folder] if has_source else [folder]
        return distribution

    def _built(self, folder: str, document: dict[str, Any]) -> Distribution | None:
        """Builds a folder's package. Returns None for an application, which is not meant to be installed."""
        files = self._needs.files
        tool = table(document, "tool")
        switches = ("uv", "package"), ("poetry", "package-mode"), ("pdm", "distribution")
        if any(table(tool, name).get(key) is False for name, key in switches):
            return None
        has_setup = f"{folder}/setup.py" in files or "[options" in files.text(f"{folder}/setup.cfg")
        if not (has_setup or document.keys() & {"build-system", "project"}):
            return None
        try:
            return self._build(folder)
        except BuildFailed as error:
            is_poetrys_application = "No file/folder found for package" in str(error)
            if is_poetrys_application or not (has_setup or "build-system" in document):
                return None
            raise PackageError(
                f"The project does not build. To work on it as it is, share it with files= (-f). {error}"
            ) from None

    def _as_declared(self, document: dict[str, Any]) -> Distribution:
        project = table(document, "project")
        where = "pyproject.toml"
        pyproject.read_poetry(self._needs, table(document, "tool", "poetry", "dependencies"))
        requires = list(texts(project.get("dependencies"), where))
        if "dependencies" in texts(project.get("dynamic"), where) and "poetry" not in table(document, "tool"):
            self._needs.notes.append(
                "The project's dynamic dependencies are not known, as it is not built. "
                "Only those in its requirements files are installed."
            )
        for extra, listed in table(project, "optional-dependencies").items():
            for text in texts(listed, where):
                requirement, _, marker = text.partition(";")
                requires.append(
                    f"{requirement} ; extra == '{extra}'" + (f" and ({marker})" if marker else "")
                )
        if not isinstance(name := project.get("name", ""), str):
            raise BadProject(where, "its name is not a string")
        return Distribution(canonical(name), requires)
