"""The figures at /metrics, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jax_slowfast.serving.model import ServedModel

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "slowfast_requests",
            "Requests for completions by status, which is 499 if the client left",
            ["status"],
            registry=self.registry,
        )
        self.tokens = Counter(
            "slowfast_tokens", "Tokens of answered requests", ["kind"], registry=self.registry
        )
        self.first_text, self.duration = (
            Histogram(f"slowfast_{name}_seconds", text, buckets=SECONDS, registry=self.registry)
            for name, text in [
                ("time_to_first_text", "From a request's arrival to its first text"),
                ("request_duration", "From a request's arrival to the end of its answers"),
            ]
        )
        self._sequences = Gauge(
            "slowfast_sequences",
            "Sequences that have a slot, or wait for one",
            ["preset", "state"],
            registry=self.registry,
        )

    def observe(self, model: ServedModel) -> None:
        for preset, engine in model.engines.items():
            self._sequences.labels(preset, "running").set(engine.running)
            self._sequences.labels(preset, "waiting").set(engine.waiting)
