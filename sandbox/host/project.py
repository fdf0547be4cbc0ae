"""A project in the workspace: what its sandbox must have, worked out once for each state of its files."""

import base64
import contextlib
import dataclasses
import json
import logging
import os
import re
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.jail import Spec
from ..guest.libraries import NOTES
from ..limits import Limits
from ..packages.bundling import read_notes
from ..packages.cache import cache_folder, digest, replace_file
from ..packages.environments import Environment
from ..text import printable
from ..wire import records
from . import helpers
from .connection import Connection
from .ignoring import has_node_tests
from .items import Item
from .repositories import read_small_file
from .sharing import HostPath, Selection, Share, plan_copy, project_folder

if TYPE_CHECKING:
    from ..packages.project.editable import Distribution

_log = logging.getLogger("sandcell")
_MAX_NOTES = 50
_FORMAT = 3  # raise it whenever the same files would give another installation
_DECLARES = re.compile(r"pyproject\.toml|setup\.(py|cfg)|([\w.-]*|tests?/)requirements[\w./-]*\.txt")
# Of git's folder, only these can change the version that a build gives.
_IN_GITS_FOLDER = re.compile(r"\.git/(?!HEAD$|packed-refs$|refs/(heads|tags)/)")
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION PDM_BUILD_SCM_VERSION PBR_VERSION "
    "POETRY_DYNAMIC_VERSIONING_BYPASS UV_DYNAMIC_VERSIONING_BYPASS"
)


@dataclass
class Installation:
    """What reading and building a project gave. It is cached for each state of the project's files."""

    environment: Environment | None = None
    notes: list[str] = field(default_factory=list)  # of what was passed over
    made: dict[str, bytes] = field(default_factory=dict)  # what the build adds to the working copy

    def to_bytes(self, state: str) -> bytes:
        made = {name: base64.b64encode(data).decode() for name, data in self.made.items()}
        return json.dumps([state, self.environment, self.notes, made], default=records.as_json).encode()

    @classmethod
    def from_bytes(cls, data: bytes, state: str) -> "Installation | None":
        """Reads what was kept, or None if the files have changed. Raises ValueError or TypeError."""
        kept_for, environment, notes, made = json.loads(data)
        if kept_for != state:
            return None
        made = {name: base64.b64decode(text) for name, text in made.items()}
        return cls(records.checked(environment, Environment), notes, made)


class Project:
    """A project's files, as they were when it was made. A fork has the same object, and copies nothing."""

    def __init__(self, source: str, items: list[Item]) -> None:
        self.source = source
        self._items = items
        self._sources = {item.name: item.source for item in items if stat.S_ISREG(item.status.st_mode)}
        for link in (item for item in items if item.target):  # it leads to something that is shared
            if os.path.isfile(link.source):
                self._sources[link.name] = link.source
        self.has_node_tests = "package.json" in self._sources and has_node_tests(source)
        self._declares_python = any(map(_DECLARES.fullmatch, self._sources))
        has_code = "package.json" not in self._sources and any(n.endswith(".py") for n in self._sources)
        self.is_python = self._declares_python or has_code
        self._passed_over: list[str] = []  # known once it is installed
        self._not_fetched: list[str] = []  # known once a sandbox has its packages
        self.generated: set[str] = set()  # the files that its build has added to the workspace
        self._installations: dict[str, Installation] = {}

    def __fspath__(self) -> str:
        return self.source

    @property
    def notes(self) -> list[str]:
        """A sentence for each way in which the sandbox differs from what the project asks for."""
        return [*self._passed_over, *self._not_fetched]

    def install(
        self, python: Callable[[], object], spec: Spec, start: Callable[[Spec], Connection], share: Share
    ) -> Environment | None:
        """Gives the project's packages, and adds to `share` what its build makes. Raises SandboxError.

        Args:
            python: gives what tells the sandbox's Python from any other.
            start: makes a sandbox to build in, should the result not be cached.
        """
        installation = (
            self._installed(digest(self.source, python()), spec, start) if self.is_python else Installation()
        )
        self._passed_over = [*installation.notes, *self._node_notes()]
        self.generated = set(installation.made)
        if share.items:
            _add_made_files(share, installation.made)
            for note in self._passed_over:
                _log.warning("%s", note)
        return installation.environment

    def warn_of_packages(self, guest: Connection, limits: Limits) -> None:
        """Warns of each package that was left out, or is not at its locked version. Raises OSError.

        The guest is asked, as the packages may have been fetched long ago, or by another machine.
        """
        environments = filter(None, (each.environment for each in self._installations.values()))
        if not any(each.optional or each.locked for each in environments):
            return
        said = helpers.run_helper(guest, limits, read_notes, [NOTES], in_session=False)
        lines = said[:_MAX_NOTES] if isinstance(said, list) else []
        self._not_fetched = [printable(str(line)[:1000]) for line in lines]
        for note in self._not_fetched:
            _log.warning("%s", note)

    def _installed(self, key: str, spec: Spec, start: Callable[[Spec], Connection]) -> Installation:
        if key not in self._installations:
            path = cache_folder("projects") / key
            state = self._state()
            installation = None
            with contextlib.suppress(OSError, ValueError, TypeError):
                installation = Installation.from_bytes(path.read_bytes(), state)
            if not installation:
                installation = self._work_out(spec, start)
                replace_file(path, installation.to_bytes(state))
            self._installations[key] = installation
        return self._installations[key]

    def _state(self) -> str:
        """Returns a stamp of all the files, as a build may read any."""
        items = (item for item in self._items if not item.is_folder and not _IN_GITS_FOLDER.match(item.name))
        stamps = ((i.name, i.status.st_size, i.status.st_mtime_ns, i.status.st_ctime_ns) for i in items)
        return digest(_FORMAT, sorted(stamps))

    def _node_notes(self) -> list[str]:
        if not self.has_node_tests or any(item.name == "node_modules" for item in self._items):
            return []
        if not re.search(r'[dD]ependencies"\s*:\s*\{\s*"', read_small_file(self._sources["package.json"])):
            return []
        return ["Node packages are not fetched. The user can run `npm install --ignore-scripts` beforehand."]

    def _work_out(self, spec: Spec, start: Callable[[Spec], Connection]) -> Installation:
        from ..packages.project.editable import read_wheel
        from ..packages.project.files import ProjectFiles
        from ..packages.project.installing import environment_of
        from . import building

        files = ProjectFiles(self._sources)
        made = dict[str, bytes]()
        items = [item for item in self._items if item.is_in_place()]
        # With neither a history nor a release's metadata, a version that comes from git has no source.
        has_version = any(item.name in (".git", "PKG-INFO") for item in items)
        variables = {} if has_version else dict.fromkeys(_VERSION_VARIABLES.split(), "0.0.0")

        def build(folder: str) -> "Distribution":
            _log.info("Building the project's %s in a sandbox.", printable(folder))
            document = files.toml(f"{folder}/pyproject.toml")
            job = building.BuildJob(
                "editable", folder, document, lambda files: files.copy_in(items), variables
            )
            built = building.build(job, building.spec_for_builds(spec), start)
            made.update(built.made)
            return read_wheel(
                building.unzipped(built.wheel), built.workspace, built.is_editable, built.python
            )

        environment, notes = environment_of(files, build)
        environment.is_isolated = self._declares_python
        return Installation(environment, [printable(note) for note in notes], made)


def plan_project(
    given: HostPath, files: list[Path], disk_mb: int, taken: list[str], exclude: Sequence[str]
) -> tuple[Project, Share]:
    """Lists a project, with the other files to copy beside it. Raises SandboxError or TypeError."""
    if isinstance(given, Project):
        return given, plan_copy(files, disk_mb, taken, Selection(exclude, given.source))
    source = project_folder(given)
    others = [path for path in files if os.path.realpath(path) != source]
    share = plan_copy([Path(source), *others], disk_mb, taken, Selection(exclude, source))
    beside = {os.path.basename(os.path.abspath(path)) for path in others}
    return Project(source, [item for item in share.items if item.name.partition("/")[0] not in beside]), share


def _add_made_files(share: Share, made: dict[str, bytes]) -> None:
    """Has each generated file, such as a `_version.py`, copied in with the folder that it lies in."""
    places = {item.name: at for at, item in enumerate(share.items)}
    for name, content in made.items() if places else ():
        if name not in places:
            item = share.items[at := places.get(name.partition("/")[0], 0)]
            share.items[at] = dataclasses.replace(item, made={**item.made, name: content})
