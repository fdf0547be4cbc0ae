"""Launches jails on the nodes of a Ray cluster.

Only the channel's bytes cross the cluster. Policy, approval, files and the audit log stay with the caller,
and each node builds the same boundary as it would for itself.
"""

import itertools
import math
import threading
import time
from typing import Any

from ...errors import CannotStart, PackageError, SandboxError
from ...extras import require
from ...wire.messages import GuestConfig
from ..jail import FETCH_SECONDS, Jail, NoMounts, Spec
from .actor import JailActor, Launched

_SECONDS = 60
_CLOSE_SECONDS = 10
_CALLS_AT_ONCE = 1000
_INLINE = 96_000  # Ray takes a larger argument through its object store, which is slower
_GLANCE = 0.2  # seconds of waiting after which a node is asked whether it is there
_SILENCE = 0.8  # seconds without an answer, after which a node is passed over
_FIRST_SILENCE = 10  # a new actor must start first
_LIST_SECONDS = 1  # for which the list of nodes is kept


class _ClusterNode:
    """A machine of the cluster, and whether it still answers.

    Ray takes a quarter of a minute to give a machine up. Until then, new work must go round it.
    """

    def __init__(self, ray: Any, actor: Any, patience: float) -> None:
        self._ray = ray
        self.actor = actor
        self._patience = patience
        self.has_failed = False
        self._heard_at = -math.inf
        self._ping: tuple[Any, float] | None = None

    def get(self, reference: Any, seconds: float) -> Any:
        """Waits for a result from the node. Raises TimeoutError or ConnectionError."""
        try:
            answer = self._ray.get(reference, timeout=seconds)
        except self._ray.exceptions.GetTimeoutError:
            raise TimeoutError("the node did not answer") from None
        except self._ray.exceptions.RayError as error:
            raise ConnectionError(f"the node or the guest is gone ({type(error).__name__})") from None
        self._heard_at = time.monotonic()
        self._ping = None
        self._patience = _SILENCE
        return answer

    def is_silent(self) -> bool:
        """Returns at once whether the node has stopped answering.

        The first to ask sends the ping by which later ones can tell.
        """
        now = time.monotonic()
        ping = self._ping
        if now < self._heard_at + _GLANCE:
            return False
        if not ping:
            self._ping = self.actor.ping.remote(), now
            return False
        try:
            self.get(ping[0], 0)
        except TimeoutError:
            return now > ping[1] + self._patience
        except ConnectionError:
            self.has_failed = True
            return True
        return False


class Cluster:
    def __init__(self) -> None:
        self._ray = require("ray", extra="ray")
        if not self._ray.is_initialized():
            raise CannotStart("Join a Ray cluster first: ray.init(address='auto').")
        # No restarts and no retries: Ray must never send a snippet a second time.
        options = {"num_cpus": 0, "max_restarts": 0, "max_task_retries": 0, "max_concurrency": _CALLS_AT_ONCE}
        self._actor_class = self._ray.remote(**options, enable_task_events=False)(JailActor)
        self._nodes: dict[str, _ClusterNode] = {}
        self._names: list[str] = []
        self._listed_at = -math.inf
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def launch(self, name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        if spec.mounts:
            raise NoMounts("A cluster cannot mount this machine's folders. Use files=.")
        failure: SandboxError = CannotStart("The cluster has no live node with a CPU.")
        # Each is waited for only while it shows life. If none does, then for as long as a start may take.
        attempts = [(each, False) for each in self._in_turn()]
        for place, is_patient in attempts:
            node = self._node(place)
            try:
                launched = self._launch_on(node, name, spec, is_patient)
            except OSError as error:
                node.has_failed |= isinstance(error, ConnectionError)
                if not is_patient and node.is_silent():
                    attempts.append((place, True))
                failure = CannotStart(f"A node did not answer; each needs Sandcell installed: {error}.")
                continue
            if isinstance(launched, PackageError):
                raise launched
            if not isinstance(launched, SandboxError):
                return _RemoteJail(node, launched[0], self._ray), launched[1]
            failure = launched
        raise failure

    def _launch_on(self, node: _ClusterNode, name: str, spec: Spec, is_patient: bool) -> Launched:
        # Each node fetches the packages for its own Python.
        deadline = time.monotonic() + (FETCH_SECONDS if spec.wanted else _SECONDS)
        asked = None
        while (is_patient or not node.is_silent()) and time.monotonic() < deadline:
            asked = asked or node.actor.launch.remote(name, spec)
            try:
                launched: Launched = node.get(asked, _GLANCE)
            except TimeoutError:
                continue
            return launched
        if asked:
            node.actor.discard.remote(asked)
        raise TimeoutError("it was silent for too long")

    def _in_turn(self) -> list[str]:
        with self._lock:
            if time.monotonic() > self._listed_at + _LIST_SECONDS or not self._names:
                nodes = self._ray.nodes()
                self._names = sorted(n["NodeID"] for n in nodes if n["Alive"] and n["Resources"].get("CPU"))
                self._listed_at = time.monotonic()
            turn = next(self._turns) % max(len(self._names), 1)
            return self._names[turn:] + self._names[:turn]

    def _node(self, name: str) -> _ClusterNode:
        with self._lock:
            if name not in self._nodes or self._nodes[name].has_failed:
                place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(name, soft=False)
                actor = self._actor_class.options(scheduling_strategy=place).remote()
                # One whose actor has failed is most likely lost, so it must answer before it is waited for.
                self._nodes[name] = _ClusterNode(
                    self._ray, actor, 0 if name in self._nodes else _FIRST_SILENCE
                )
            return self._nodes[name]


class _RemoteJail:
    def __init__(self, node: _ClusterNode, number: int, ray: Any) -> None:
        self._node = node
        self._number = number
        self._ray = ray
        self._turns = itertools.count()
        self._pending: Any = None  # the one request for output, which a sender may make too
        self._asking = threading.Lock()
        self._error_output = ""

    def send(self, data: bytes, seconds: float) -> None:
        actor = self._node.actor
        turn = (self._number, next(self._turns), seconds)
        with self._asking:
            if not self._pending and len(data) <= _INLINE:
                # One trip for a request and its reply. A failure shows when that is awaited.
                self._pending = actor.exchange.remote(*turn, data)
                return
        pieces = [data[at : at + _INLINE] for at in range(0, len(data), _INLINE)]
        self._node.get(actor.send.remote(*turn, *pieces), seconds)

    def receive(self, seconds: float) -> bytes:
        # The same request is waited for again after a timeout, or its bytes would be lost.
        with self._asking:
            self._pending = self._pending or self._node.actor.receive.remote(self._number)
        data: bytes = self._node.get(self._pending, seconds)
        self._pending = None
        return data

    def close(self) -> None:
        """Closes the jail. A silent node is not waited for. If it comes back, it finds the request."""
        if not self._ray.is_initialized():
            return
        asked = self._node.actor.close.remote(self._number)
        deadline = time.monotonic() + _CLOSE_SECONDS
        while True:
            try:
                self._error_output = self._node.get(asked, _GLANCE)
            except OSError as error:
                self._error_output = str(error)
                if (
                    isinstance(error, TimeoutError)
                    and not self._node.is_silent()
                    and time.monotonic() < deadline
                ):
                    continue
            return

    def error_output(self) -> str:
        return self._error_output
