"""Launches jails on the nodes of a Ray cluster.

Only the channel's bytes cross the cluster. Policy, approval, files and the audit log stay with the caller,
and each node builds the same boundary as it would for itself.
"""

import itertools
import threading
from typing import Any

from ..errors import SandboxError
from ..extras import require
from ..wire.messages import GuestConfig
from . import launch
from .jail import Jail, NoMounts, PackageError, Spec

_SECONDS, _FETCH_SECONDS = 60, 900
_LONG_POLL = 1.0
_CALLS_AT_ONCE = 1000


class Relay:
    """The actor, one to a node. If it dies, its guests see their channels close, and end."""

    def __init__(self) -> None:
        self._jails: dict[int, Jail] = {}
        self._numbers = itertools.count()

    def launch(self, name: str, spec: Spec) -> tuple[int, GuestConfig] | str | PackageError:
        try:
            jail, config = launch(name, spec)
        except PackageError as error:
            return PackageError(str(error))
        except SandboxError as error:
            return str(error)
        self._jails[number := next(self._numbers)] = jail
        return number, config

    def send(self, number: int, data: bytes, seconds: float) -> None:
        self._jails[number].send(data, seconds)

    def receive(self, number: int) -> bytes:
        try:
            return self._jails[number].receive(_LONG_POLL)
        except TimeoutError:
            return b""

    def close(self, number: int) -> str:
        jail = self._jails.pop(number)
        jail.close()
        return jail.error_output()


class Cluster:
    def __init__(self) -> None:
        self._ray = require("ray", extra="ray")
        if not self._ray.is_initialized():
            raise SandboxError("Join a Ray cluster first: ray.init(address='auto').")
        # No restarts and no retries: Ray must never send a snippet a second time.
        options = {"num_cpus": 0, "max_restarts": 0, "max_task_retries": 0, "max_concurrency": _CALLS_AT_ONCE}
        self._actor = self._ray.remote(**options)(Relay)
        self._relays: dict[str, Any] = {}
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def launch(self, name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        if spec.mounts:
            raise NoMounts("A cluster cannot mount this machine's folders. Use files=.")
        nodes = sorted(n["NodeID"] for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("CPU"))
        turn = next(self._turns) % max(len(nodes), 1)
        reason = "The cluster has no live node with a CPU."
        seconds = _FETCH_SECONDS if spec.packages else _SECONDS  # each node fetches them for its own Python
        for node in nodes[turn:] + nodes[:turn]:
            relay = self._relay(node)
            try:
                launched = self._ray.get(relay.launch.remote(name, spec), timeout=seconds)
            except self._ray.exceptions.RayError as error:
                self._relays.pop(node, None)
                reason = f"A node did not answer; each needs Sandcell installed. {type(error).__name__}"
                continue
            if isinstance(launched, PackageError):
                raise launched
            if not isinstance(launched, str):
                return _RemoteJail(self._ray, relay, launched[0]), launched[1]
            reason = launched
        raise SandboxError(reason)

    def _relay(self, node: str) -> Any:
        with self._lock:
            if node not in self._relays:
                place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
                self._relays[node] = self._actor.options(scheduling_strategy=place).remote()
            return self._relays[node]


class _RemoteJail:
    def __init__(self, ray: Any, relay: Any, number: int) -> None:
        self._ray, self._relay, self._number = ray, relay, number
        self._pending: Any = None
        self._error_output = ""

    def send(self, data: bytes, seconds: float) -> None:
        self._get(self._relay.send.remote(self._number, data, seconds), seconds)

    def receive(self, seconds: float) -> bytes:
        # The same request is waited for again after a timeout, or its bytes would be lost.
        self._pending = self._pending or self._relay.receive.remote(self._number)
        data: bytes = self._get(self._pending, seconds)
        self._pending = None
        return data

    def close(self) -> None:
        try:
            if self._ray.is_initialized():
                self._error_output = self._get(self._relay.close.remote(self._number), 10)
        except OSError as error:
            self._error_output = str(error)

    def error_output(self) -> str:
        return self._error_output

    def _get(self, reference: Any, seconds: float) -> Any:
        try:
            return self._ray.get(reference, timeout=seconds)
        except self._ray.exceptions.GetTimeoutError:
            raise TimeoutError("the node did not answer") from None
        except self._ray.exceptions.RayError as error:
            raise ConnectionError(f"the node or the guest is gone ({type(error).__name__})") from None
