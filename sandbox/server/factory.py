"""Makes the server's sandboxes."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import backends
from ..backends.jail import Jail, Spec
from ..backends.zones import host_zone
from ..box import Sandbox
from ..errors import SandboxError
from ..host.audit import AuditLog, OnCall
from ..host.functions import ClientsFunction, by_name
from ..host.remote import lowest
from ..limits import Limits
from ..lists import as_list
from ..options import SandboxOptions
from ..packages.environments import Environment
from ..pool import Pool
from ..wire.messages import GuestConfig
from .records import ClientSettings
from .refusals import RequestRefused

WARM_SANDBOXES = 4
_MAX_HOSTS = 1000
_STARTS_AT_ONCE = 16  # each takes several open files for a moment

Found = TypeVar("Found")


class SandboxFactory:
    """Takes sandboxes from a warm pool, or starts one if a client's settings differ from the server's.

    Raises:
        SandboxError: no sandbox starts with these options.
    """

    def __init__(self, options: SandboxOptions, most: int, allows_projects: bool = False) -> None:
        self._allows_projects = allows_projects
        self.limits = options.get("limits") or Limits()
        self.packages = as_list("packages", options.get("packages", ()), str)
        self.imports = as_list("imports", options.get("imports", ()), str)
        self.connection_places: threading.Semaphore | None = None  # for all sandboxes' connections together
        self.hosts = as_list("network", options.get("network") or (), str)
        functions = as_list("functions", options.get("functions", ()))
        self.functions = by_name(functions)
        self._functions = dict(zip(self.functions, functions, strict=True))  # as `Sandbox` takes them
        self._audit = AuditLog(options.get("audit")).path
        # With a launcher named, SANDCELL_URL cannot make the server a client.
        self._launcher = options.get("launcher") or backends.launch
        self._options = options | {"audit": None, "functions": functions, "launcher": self._launcher}
        self._options["network"] = self.hosts
        self._starting = threading.Semaphore(_STARTS_AT_ONCE)
        self._pool = Pool(min(WARM_SANDBOXES, most), most=most + WARM_SANDBOXES, **self._options)
        with self._pool.take() as first:
            self.backend = self._options["backend"] = first.backend
            self.policy = first.policy

    def require_projects(self) -> None:
        """Raises RequestRefused unless clients may have the server fetch what their projects need."""
        if not self._allows_projects:
            raise RequestRefused(
                "The server was not started with `--allow-projects --shell all`, "
                "so it installs no project of a client's."
            )

    def take(self, settings: ClientSettings | None, owner: str, session: str, on_call: OnCall) -> Sandbox:
        """Returns a sandbox whose calls are logged under `owner` and `session`. Raises SandboxError."""
        limits = lowest(settings.limits, self.limits) if settings else self.limits
        clients = settings.functions if settings else {}
        zone = settings.time_zone if settings and settings.time_zone != host_zone() else None
        changes: dict[str, Any] = {"time_zone": zone} if zone else {}
        if settings and settings.python_environment is not None:
            self.require_projects()  # it may have been stored by a server with other flags
            changes |= {"packages": (), "python_environment": Environment(**settings.python_environment)}
        box = None
        if limits == self.limits and not clients and not changes:
            with contextlib.suppress(SandboxError):  # none is warm, and its last failure may be long past
                box = self._pool.take(timeout=0)
        if box is None:
            functions = [function for name, function in self._functions.items() if name not in clients]
            functions += [ClientsFunction(name, doc) for name, doc in clients.items()]
            launcher = functools.partial(self._launch_with, changes)
            with self._starting:
                box = Sandbox(
                    **self._options | {"limits": limits, "functions": functions, "launcher": launcher}
                )
        try:
            box.core.rules.audit.assign(self._audit, owner, on_call, session)
            if gateway := box.core.network.gateway:
                gateway.hold_to(settings.hosts if settings else None, self.connection_places)
        except BaseException:
            box.close()
            raise
        return box

    def check_hosts(self, hosts: Sequence[str]) -> None:
        """Raises RequestRefused unless the server's list covers these, and ValueError if one is mistaken."""
        if not hosts:
            return
        from ..network import hosts as host_list

        if len(hosts) > _MAX_HOSTS:
            raise RequestRefused(f"A client may list at most {_MAX_HOSTS:,} hosts.")
        ceiling = host_list.parse_list(self.hosts)
        for entry in host_list.parse_list(hosts):
            if not host_list.within(entry, ceiling):
                listed = f"It allows: {', '.join(self.hosts)}." if self.hosts else "It allows no host."
                raise RequestRefused(f"The server was not started with `--net {entry}`. {listed}")

    def inspect(self, look: Callable[[Sandbox], Found]) -> Found:
        """Calls `look` with a sandbox that no client gets, to learn what every sandbox will be like."""
        with self.take(None, "", "", lambda status, seconds: None) as box:
            return look(box)

    def record_act(
        self, tool: str, text: str, token_name: str, session: str | None = None, is_allowed: bool = True
    ) -> None:
        """Logs something that is done to sessions, and not in a sandbox. Raises AuditFailed."""
        audit = AuditLog(None)
        audit.assign(self._audit, token_name, session=session)
        with audit.record(self.backend, tool, text, "allowed" if is_allowed else "refused") as log:
            log("ok" if is_allowed else "denied")

    def close(self) -> None:
        self._pool.close()

    def _launch_with(self, changes: dict[str, Any], backend: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        return self._launcher(backend, dataclasses.replace(spec, **changes))
