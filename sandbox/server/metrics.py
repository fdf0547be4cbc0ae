"""What the server counts, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from .refusals import RequestRefused

_SEES_ALL = "metrics"  # the token of this name sees every token's figures
_BUCKETS = (0.001, 0.01, 0.1, 1, 10, 60, 600)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.sessions = Gauge(
            "sandcell_sessions", "Sessions, awake or asleep.", ["token", "front", "state"], registry=registry
        )
        self._calls = Counter(
            "sandcell_calls", "Calls, by how they ended.", ["token", "front", "status"], registry=registry
        )
        self._seconds = Histogram(
            "sandcell_call_seconds", "How long calls took.", ["token"], registry=registry, buckets=_BUCKETS
        )
        self._refusals = Counter(
            "sandcell_refusals", "Requests that were turned down.", ["token", "reason"], registry=registry
        )

    def count_call(self, owner: str, front: str, status: str, seconds: float) -> None:
        self._calls.labels(owner, front, status).inc()
        self._seconds.labels(owner).observe(seconds)

    def count_refusal(self, owner: str, refusal: RequestRefused) -> None:
        self._refusals.labels(owner, refusal.reason).inc()

    def text_for(self, owner: str, is_only_token: bool) -> bytes:
        sees_all = is_only_token or owner == _SEES_ALL
        return generate_latest(self._registry if sees_all else _OneTokensMetrics(self._registry, owner))


class _OneTokensMetrics(Collector):
    """Collects one token's figures. The process's own are left out, as they reveal others' sessions."""

    def __init__(self, registry: CollectorRegistry, owner: str) -> None:
        self._registry = registry
        self._owner = owner

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [s for s in metric.samples if s.labels.get("token") == self._owner]
            yield metric
