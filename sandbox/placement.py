"""Chooses where a sandbox runs: at a server, or on a backend of this machine."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import backends
from .backends import remote
from .backends.jail import Spec
from .host.connection import Connection
from .options import SandboxOptions
from .plan import Plan
from .policy import Policy

if TYPE_CHECKING:
    from .backends.remote.address import Address
    from .host.remote import Remote


def connect(
    plan: Plan, session_name: str | None = None, create: bool = True
) -> "tuple[Connection, Remote | None]":
    """Starts the guest. Returns the connection to it, and the server if it runs at one.

    `session_name` is that of a session which the server is to keep, and with `create` to make.
    """
    if not plan.address:
        launcher = plan.options["launcher"]
        assert launcher

        def start_on(name: str) -> Connection:
            def start(spec: Spec) -> Connection:
                return Connection(name, spec, launcher)

            return start(_with_project(plan, lambda: backends.python_of(name, plan.spec), start))

        return backends.choose(plan.backend, plan.spec, start_on), None
    address = plan.address

    def start_a_build(spec: Spec) -> Connection:
        return _open_at(address, dataclasses.replace(spec, limits=plan.spec.limits), Policy())[0]

    return _open_at(
        address, _with_project(plan, lambda: address.url, start_a_build), plan.policy, session_name, create
    )


def options_for_fork(own: SandboxOptions, changes: SandboxOptions) -> SandboxOptions:
    """Returns a sandbox's options with `changes`. A fork that runs elsewhere inherits no placement."""
    options = own.copy()
    if own["url"] and changes.keys() & {"backend", "url"}:
        options |= {"backend": "auto", "url": None, "token": None}
    if changes.get("url"):
        options |= {"backend": "auto", "launcher": None}
    if not changes.get("network", True):  # a fork with no network has no use for them
        options["secrets"] = None
    return options | changes


def _with_project(plan: Plan, python: Callable[[], object], start: Callable[[Spec], Connection]) -> Spec:
    """Returns the plan's spec with its project's packages. `start` makes the sandboxes that builds need."""
    if not plan.project:
        return plan.spec
    environment = plan.project.install(python, plan.spec, start, plan.share)
    return dataclasses.replace(plan.spec, python_environment=environment)


def _open_at(
    address: "Address", spec: Spec, policy: Policy, name: str | None = None, create: bool = True
) -> "tuple[Connection, Remote]":
    from .host.remote import Remote
    from .host.shared_connection import SharedConnection

    server = Remote(address, spec, policy, name, create)
    kind = Connection if name is None else SharedConnection
    connection = kind(remote.NAME, dataclasses.replace(spec, limits=server.limits), server.launch)
    connection.withheld = server.withheld
    return connection, server
