"""What a sandbox's Python is to have, as plain data that can be cached and sent to another machine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from ..errors import PackageError
from ..text import first_few, printable
from ..wire.records import Record
from .requirements import checked, checked_with_markers

# Builds a source archive into a wheel in the given folder, inside a sandbox. Raises PackageError.
Builder = Callable[[Path, Path], Path]


class BuildFailed(PackageError):
    """A package's own build went wrong."""


class Environment(Record):
    """The packages of a project or of a build."""

    requirements: Sequence[str] = ()
    optional: Sequence[str] = ()  # those of them that are left out if they cannot be had
    constraints: Sequence[str] = ()
    locked: Sequence[str] = ()  # each is `name==version`, perhaps with a marker
    provided: Sequence[str] = ()  # the project's own distributions, which are never fetched
    files: Mapping[str, str] = MappingProxyType({})  # their metadata and scripts, as installed
    paths: Sequence[str] = ()  # the folders of the workspace that they are imported from
    is_isolated: bool = True  # a program that is started there sees these packages and no others


@dataclass(frozen=True)
class Wanted:
    """All that decides what a folder of fetched packages holds, but for the Python that it is for."""

    requirements: list[str]
    constraints: list[str] = field(default_factory=list)
    locked: list[str] = field(default_factory=list)
    provided: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    may_borrow: bool = True  # what the sandbox has already is not fetched, where its version will do

    @classmethod
    def of(cls, packages: Sequence[str], environment: Environment | None = None) -> "Wanted":
        if environment is None:
            return cls(checked(packages))
        requirements = sorted({*checked(packages), *environment.requirements})
        lists = environment.constraints, environment.locked, environment.provided
        constraints, locked, provided = map(sorted, lists)
        optional = sorted(set(environment.optional) - set(checked(packages)))
        return cls(
            requirements, constraints, locked, provided, optional, may_borrow=not environment.is_isolated
        )

    @property
    def key(self) -> object:
        """Stands for it in a cache. A plain list keeps the key that earlier releases gave it."""
        return self.requirements if self == Wanted(self.requirements) else vars(self)

    def require_plain(self) -> None:
        """Raises PackageError if anything but names, versions and markers would reach the installer."""
        try:
            checked_with_markers([*self.requirements, *self.constraints, *self.locked])
        except ValueError as error:
            raise PackageError(f"Cannot fetch packages: {printable(str(error)[:300])}") from None

    def __str__(self) -> str:
        names = [each.partition(";")[0] for each in self.requirements]
        return first_few(names, 8)


@dataclass(frozen=True)
class TargetPython:
    """The Python that packages are fetched for."""

    version: tuple[int, int]
    key: Sequence[str]  # differs wherever a wheel that was built for one might not suit another
    build: Builder
    present: Mapping[str, str]  # the version of each distribution that it has
    options: Sequence[str] = ()  # uv's, for a Python that is not the host's
