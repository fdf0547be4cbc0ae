"""The one typed configuration of a sandbox, for whatever passes it on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, cast

from .approval import Approver
from .backends.jail import Launcher
from .host.sharing import HostPath
from .limits import Limits
from .policy import Policy

if TYPE_CHECKING:
    from .network.secrets import Secret


class SandboxOptions(TypedDict, total=False):
    """The arguments of `Sandbox`, whose docstring explains each."""

    backend: str
    files: HostPath | Iterable[HostPath]
    project: HostPath | None
    exclude: str | Iterable[str]
    mounts: HostPath | Iterable[HostPath]
    limits: Limits | None
    policy: Policy | None
    image: str | None
    runtime: str | None
    imports: Iterable[str]
    packages: Iterable[str]
    network: Iterable[str] | None
    secrets: "Mapping[str, Secret] | None"
    audit: HostPath | None
    functions: Iterable[Any]
    approve: Approver | None
    approve_all: bool
    url: str | None
    token: str | None
    launcher: Launcher | None


def reusable(options: SandboxOptions) -> SandboxOptions:
    """Returns a copy for many sandboxes. An iterator would serve only the first."""
    return cast(
        SandboxOptions, {name: list(v) if isinstance(v, Iterator) else v for name, v in options.items()}
    )
