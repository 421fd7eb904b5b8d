"""Prometheus metrics under vLLM's names, which dashboards, autoscalers and routers know."""

import os
from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from nybble.engine.loop import Statistics
from nybble.server.choice import Choice

_SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 2.5, 5, 7.5)]


class Metrics:
    def __init__(self, name: str, unfinished: Collection[Choice]) -> None:
        self._labels, self._unfinished = {"model_name": name, "engine": "0"}, unfinished
        self._prompt_tokens = self._generated_tokens = 0
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(pid=os.getppid, registry=registry)  # the engine's
        ProcessCollector("http", registry=registry)

        def seconds(what: str, description: str) -> Histogram:
            family = Histogram(f"vllm:{what}_seconds", description, self._labels, registry=registry, buckets=_SECONDS)
            return family.labels(**self._labels)

        self._queue = seconds("request_queue_time", "From a request's arrival at the engine until it has memory.")
        self._first_token = seconds("time_to_first_token", "From a request's arrival at the engine to its first token.")
        self._whole = seconds("e2e_request_latency", "From a request's arrival at the engine to its last token.")
        self._per_token = seconds("request_time_per_output_token", "A request's mean time for each later token.")
        self.inter_token = seconds("inter_token_latency", "The mean time for each token that a stream sends together.")
        labels = [*self._labels, "finished_reason"]
        ended = Counter("vllm:request_success", "Requests that have ended.", labels, registry=registry)
        self._ended = {why: ended.labels(*self._labels.values(), why) for why in ("stop", "length", "abort", "error")}

    def record(self, choice: Choice) -> None:
        """Once it has ended, or has been given up."""
        first, last = choice.first_request, choice.request
        self._prompt_tokens += _prompt_tokens(choice)
        self._generated_tokens += choice.generated
        reason = "stop" if choice.finish == "tool_calls" else choice.finish
        self._ended[reason or ("error" if last.error else "abort")].inc()
        if first.first_token:
            self._queue.observe(first.admitted - first.arrived)
            self._first_token.observe(first.first_token - first.arrived)
        if choice.finish:
            self._whole.observe(last.ended - first.arrived)
            if choice.tokens > 1:
                self._per_token.observe((last.ended - first.first_token) / (choice.tokens - 1))

    def text(self, statistics: Statistics) -> bytes:
        self._statistics = statistics
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now = self._statistics
        prompts = self._prompt_tokens + sum(map(_prompt_tokens, self._unfinished))
        generated = self._generated_tokens + sum(choice.generated for choice in self._unfinished)
        for kind, name, description, value in (
            (GaugeMetricFamily, "num_requests_running", "Requests in the batch.", now.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", now.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of the caches in use, from 0 to 1.", now.cache_usage),
            (CounterMetricFamily, "prompt_tokens", "Tokens of prompts that have been read.", prompts),
            (CounterMetricFamily, "generation_tokens", "Tokens generated.", generated),
            (CounterMetricFamily, "num_preemptions", "Times that a request gave up its memory.", now.preemptions),
            (CounterMetricFamily, "prefix_cache_queries", "Tokens looked up in the prefix cache.", now.queried_tokens),
            (CounterMetricFamily, "prefix_cache_hits", "Tokens found in the prefix cache.", now.cached_tokens),
            (CounterMetricFamily, "spec_decode_num_drafts", "Rounds that verified drafts.", now.rounds),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens drafted.", now.drafted),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Drafted tokens accepted.", now.accepted),
        ):
            family = kind(f"vllm:{name}", description, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family


def _prompt_tokens(choice: Choice) -> int:
    return choice.first_request.prompt_length if choice.generated else 0
