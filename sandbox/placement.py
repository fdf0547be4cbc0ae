"""Chooses where a sandbox runs: at a server, or on a backend of this machine."""

import dataclasses
from typing import TYPE_CHECKING

from . import backends
from .backends import remote
from .host.connection import Connection
from .options import SandboxOptions
from .plan import Plan

if TYPE_CHECKING:
    from .host.remote import Remote


def connect(plan: Plan) -> "tuple[Connection, Remote | None]":
    """Starts the guest. Returns the connection to it, and the server if it runs at one."""
    if not plan.address:
        launcher = plan.options["launcher"]
        assert launcher
        return backends.choose(
            plan.backend, plan.spec, lambda name: Connection(name, plan.spec, launcher)
        ), None
    from .host.remote import Remote

    server = Remote(plan.address, plan.spec, plan.policy)
    connection = Connection(remote.NAME, dataclasses.replace(plan.spec, limits=server.limits), server.launch)
    connection.withheld = server.withheld
    return connection, server


def options_for_fork(own: SandboxOptions, changes: SandboxOptions) -> SandboxOptions:
    """Returns a sandbox's options with `changes`. A fork that runs elsewhere inherits no placement."""
    options = own.copy()
    if own["url"] and changes.keys() & {"backend", "url"}:
        options |= {"backend": "auto", "url": None, "token": None}
    if changes.get("url"):
        options |= {"backend": "auto", "launcher": None}
    return options | changes
