"""Checks a sandbox's options and works out what they ask for, before anything is started."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import backends
from .backends import remote
from .backends.jail import Spec
from .host import sharing
from .host.audit import AuditLog
from .host.functions import HostFunction, by_name, docs_of
from .limits import Limits
from .lists import as_list, module_names
from .options import SandboxOptions
from .policy import Policy
from .policy.testing import allowing_commits, allowing_tests

if TYPE_CHECKING:
    from .backends.remote.address import Address
    from .host.project import Project
    from .network.gateway import Gateway
    from .network.secrets import Secret


@dataclass(frozen=True)
class Plan:
    """All that a core is started from."""

    backend: str  # as it was asked for, so it may be "auto"
    address: "Address | None"  # of the server, if it runs at one
    spec: Spec
    policy: Policy
    functions: dict[str, HostFunction]
    audit: AuditLog
    gateway: "Gateway | None"  # if this process is to make its connections
    share: sharing.Share  # the files to copy in
    selection: sharing.Selection
    project: "Project | None"
    options: SandboxOptions  # for a fork: without `files`, and independent of the working directory


def make_plan(options: SandboxOptions) -> Plan:
    """Takes every option of `Sandbox`.

    Raises:
        SandboxError: a path cannot be shared, or the audit log cannot be written.
        TypeError, ValueError: an option is wrong.
    """
    if not isinstance(options["limits"], Limits | None) or not isinstance(options["policy"], Policy | None):
        raise TypeError("limits takes Limits(...), and policy Policy(...) or Policy.from_file(path).")
    limits = options["limits"] or Limits()
    functions = as_list("functions", options["functions"])
    imports = module_names("imports", options["imports"])
    packages = as_list("packages", options["packages"], str)
    mount_paths = sharing.as_paths(options["mounts"], "mounts")
    address = remote.address_for(**options | {"mounts": mount_paths})
    host_functions = by_name(functions)
    audit = AuditLog(options["audit"])
    hosts = as_list("network", options["network"] or (), str)
    gateway = _plan_network(hosts, options["secrets"], limits, audit, is_remote=address is not None)

    exclude = as_list("exclude", options["exclude"], str)
    selection = sharing.Selection(exclude)
    mounts = sharing.plan_mounts(mount_paths, exclude)
    files = sharing.as_paths(options["files"])
    taken = [mount.name for mount in mounts]
    policy = options["policy"] or Policy()
    project = None
    if options["project"] is None:
        share = sharing.plan_copy(files, limits.disk_mb, taken, selection)
    else:
        from .host.project import plan_project

        project, share = plan_project(options["project"], files, limits.disk_mb, taken, exclude)
        selection = sharing.Selection(exclude, project.source)
        if policy.allow is None:  # a list of the user's own is exact
            policy = allowing_commits(allowing_tests(policy, project.has_node_tests))
    asked_for = mounts[: len(mount_paths)]  # the rest are what git needs
    share.withheld += [f"{mount.name}/{path}" for mount in asked_for for path in mount.hidden]

    docs = docs_of(host_functions)
    spec = Spec(
        limits,
        mounts,
        options["image"],
        options["runtime"],
        list(imports),
        docs,
        packages,
        builder=_build_archive,
        hosts=hosts,
        network=gateway.guest_config() if gateway else None,
    )
    for_a_fork = options | {
        "files": (),
        "project": project,
        "exclude": exclude,
        "mounts": [path.absolute() for path in mount_paths],
        "imports": imports,
        "packages": packages,
        "network": hosts,
        "secrets": dict(options["secrets"] or {}),
        "audit": audit.path,
        "functions": functions,
        "url": address.url if address else None,
        "token": address.token if address else None,
        "launcher": None if address else options["launcher"] or backends.launch,
    }
    return Plan(
        backend=options["backend"],
        address=address,
        spec=spec,
        policy=policy,
        functions=host_functions,
        audit=audit,
        gateway=gateway,
        share=share,
        selection=selection,
        project=project,
        options=for_a_fork,
    )


def _plan_network(
    hosts: list[str], secrets: "Mapping[str, Secret] | None", limits: Limits, audit: AuditLog, is_remote: bool
) -> "Gateway | None":
    if secrets and is_remote:
        raise ValueError("A server's client cannot bring secrets. Start the server with --secret NAME@HOST.")
    if is_remote or not (hosts or secrets):
        return None
    from .network.gateway import Gateway

    return Gateway(hosts, secrets or {}, limits, audit)


def _build_archive(backend: str, spec: Spec, archive: Path, folder: Path) -> Path:
    from .host.building import build_archive  # slow to import, and seldom needed

    return build_archive(backend, spec, archive, folder)
