"""Starting a sandbox or a template: the guest's configuration, and its first replies."""

from collections.abc import Mapping, Sequence

from ..records import Record
from .base import Message


class Mount(Record):
    """A file or folder of the host's, which the sandbox sees read-only."""

    name: str  # in the workspace
    source: str
    hidden: Sequence[str]  # relative to the source


class FilesystemConfig(Message):
    """What a guest sees of files. The sandboxes of one template have all of it in common."""

    version: int
    workspace: str
    writable: Sequence[str]
    mounts: Sequence[Mount]
    disk_backstop: int  # the kernel's own cap, in bytes
    site_packages: Sequence[str] = ()
    added_packages: Sequence[str] = ()  # folders that only untrusted code imports from, ahead of those
    venv: str | None = None  # leads to them, for the programs that are started
    foreign: Sequence[str] = ()  # the host's paths, which are no part of a writable folder that they lie in
    socket_families: Sequence[int] | None = None  # with a list, the seccomp filter is applied
    # For a backend whose launcher builds no boundary:
    own_folder: str | None = None  # holds the writable folders; the guest makes it and removes it
    readable: Sequence[str] | None = None  # with a list, everything else is closed and hidden
    guards_folder: str | None = None  # RestrictedPython's; with it, the language guards are on


class NetworkConfig(Record):
    """All that a guest with a network is told of it. The list of hosts and the secrets stay on the host."""

    placeholders: Mapping[str, str]  # environment variables that stand for secrets
    certificates: str  # to trust, as PEM


class GuestConfig(FilesystemConfig):
    """The host's first message. Answered by Ready or StartFailed. Sizes are in bytes."""

    imports: Sequence[str]
    functions: Mapping[str, str]  # each host function's docstring
    memory: int
    processes: int
    disk: int
    output_chars: int
    background_seconds: float
    job_seconds: float = 3600
    project_paths: Sequence[str] = ()  # the folders of the workspace that a project is imported from
    size_folders: bool = False  # the launcher could not cap the writable folders, so the guest does
    brokered: bool = False
    cgroup: bool = False
    defers_interpreter: bool = False  # until a request needs one, as a judge's sandbox may never
    network: NetworkConfig | None = None


class TemplateConfig(FilesystemConfig):
    """Makes the guest a template, in place of GuestConfig. Answered by TemplateReady or CannotPreload."""

    preload: Sequence[str]


SUBTEMPLATE = b"b"  # sent to a template with a socket, to fork a template with more preloads


class TemplateReady(Message):
    """The template waits for sockets. Each gets a new sandbox, which says Forked or StartFailed there."""

    pid: int
    host_folder: str | None  # if it got no root of its own: where its sandboxes make their folders


class CannotPreload(Message):
    """The module fails to import, or leaves something that forks must not share. The template ends."""

    name: str


class SourcesWanted(Message):
    """Asks for source, as the guest's Python is not the host's. `boot.py` spells this frame by hand."""


class Booted(Message):
    """The guest has its code. Its payload is the bytecode that it had to compile."""


class Ready(Message):
    version: int


class StartFailed(Message):
    reason: str
    for_a_mount: bool = False  # it would start with no mounts
