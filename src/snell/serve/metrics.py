"""What `/metrics` gives. docs/serving.md describes each."""

import time
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

RATE_SECONDS = 10


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels or ["model"], "snell", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, ["model", *labels], "snell", registry=registry)

        def histogram(name: str, text: str, buckets: list[float]) -> Histogram:
            return Histogram(name, text, ["model"], "snell", registry=registry, buckets=buckets)

        self.requests = counter("requests", "That have ended.", "route", "status")
        self.queue = gauge("queue_length", "Requests that wait for a place in a batch.")
        self.running = gauge("running_requests", "Answers that have a place in the batch.")
        self.batch_size = histogram("batch_size", "Requests in a call.", [2**n for n in range(10)])
        self.seconds = counter("execution_seconds", "Spent running the model.")
        self.first_token = histogram(
            "time_to_first_token_seconds",
            "From a request's arrival.",
            [0.01 * 2**n for n in range(14)],
        )
        self.generated = counter("generated_tokens", "Of answers.")
        self.rate = gauge("tokens_per_second", f"Generated, over the last {RATE_SECONDS} s.")
        self.drafted = counter("drafted_tokens", "That were tried ahead.")
        self.accepted = counter("accepted_tokens", "Of those drafted, that were right.")
        self.read = counter("prompt_tokens", "That were computed.")
        self.reused = counter("reused_tokens", "Of prompts, that were found in the KV cache.")
        self.pages = gauge("kv_pages", "Of the KV cache: held, cached or free.", "state")
        self.preemptions = counter("preemptions", "Answers that had to give up their pages.")
        self.loaded = gauge("model_loaded", "Whether a graph is in memory.")
        self.tuned = gauge("model_tuned", "Whether a graph runs its tuned program.")


class Rate:
    """Of something that is counted, in the last few seconds."""

    def __init__(self) -> None:
        self.counts: deque[tuple[float, int]] = deque()

    def add(self, count: int) -> None:
        self.counts.append((time.monotonic(), count))
        self._forget()

    def __call__(self) -> float:
        self._forget()
        return sum(count for _, count in self.counts) / RATE_SECONDS

    def _forget(self) -> None:
        while self.counts and self.counts[0][0] < time.monotonic() - RATE_SECONDS:
            self.counts.popleft()
