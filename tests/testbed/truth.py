"""What really happened in the real vLLM: by its own metrics, and by the simulated GPU's step log.

Nothing here uses labctl's code, so that a fault there cannot hide itself.
"""

import dataclasses
import heapq
import random
import urllib.request
from collections import Counter
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families


def metrics(url):
    """vLLM's series without their prefix, each summed over its labels. Two readings can be subtracted."""
    with urllib.request.urlopen(f"{url}/metrics", timeout=10) as response:
        families = text_string_to_metric_families(response.read().decode())
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name.removeprefix("vllm:")] += sample.value
    return totals


def mean_ms(growth, histogram):
    return 1000 * growth[f"{histogram}_seconds_sum"] / growth[f"{histogram}_seconds_count"]


@dataclasses.dataclass
class Request:
    """One request as the GPU saw it. Times are seconds on the monotonic clock."""

    prompt_tokens: int
    cached_tokens: int
    start_s: float
    # When each token was ready, the end-of-sequence token included.
    tokens_s: list[float] = dataclasses.field(default_factory=list)
    stopped: bool = False

    @property
    def prefill_ms(self):
        return 1000 * (self.tokens_s[0] - self.start_s)

    @property
    def tpot_ms(self):
        return 1000 * (self.tokens_s[-1] - self.tokens_s[0]) / (len(self.tokens_s) - 1)


def requests_in(steps):
    """In the order in which they began. vLLM schedules one step ahead, and drops a token made after the end."""
    requests = {}
    for step in steps:
        for name, prompt_tokens, cached_tokens in step["new"]:
            requests.setdefault(name, Request(prompt_tokens, cached_tokens, step["start"]))
        for name, is_end in step["tokens"].items():
            if not (request := requests[name]).stopped:
                request.tokens_s.append(step["end"])
                request.stopped = is_end
    return list(requests.values())


def tpot_ms(requests):
    return fmean(request.tpot_ms for request in requests)


def tokens_per_s(requests, window):
    """The tokens made during a point's `window`, which counts from its first request."""
    start_s, end_s = (requests[0].start_s + window[edge] for edge in ("start_s", "end_s"))
    made = sum(start_s <= time_s < end_s for request in requests for time_s in request.tokens_s)
    return made / (end_s - start_s)


def capacity_per_s(requests, slots, ttft_s):
    """The highest Poisson rate at which 95% of such requests meet `ttft_s`, by a long simulation of their queue."""
    # vLLM schedules one step ahead, so a slot is given to the next request one step after its last token.
    hold_s = fmean(each.tokens_s[-1] - each.start_s + each.tpot_ms / 1000 for each in requests)
    allowed_wait_s = ttft_s - fmean(each.prefill_ms + each.tpot_ms for each in requests) / 1000

    def share_in_time(rate, count=50_000):
        arrivals, now_s, free_s, in_time = random.Random(0), 0, [0] * slots, 0
        for _ in range(count):
            now_s += arrivals.expovariate(rate)
            start_s = max(now_s, free_s[0])
            heapq.heapreplace(free_s, start_s + hold_s)
            in_time += start_s - now_s <= allowed_wait_s
        return in_time / count

    rates = (slots / hold_s * percent / 100 for percent in range(100, 0, -1))
    return next(rate for rate in rates if share_in_time(rate) >= 0.95)
