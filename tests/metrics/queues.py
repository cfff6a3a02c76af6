"""Records of simulated servers, whose true figures are known."""

import heapq
import random
from array import array

from labctl.core.records import Record
from labctl.metrics.columns import RecordColumns


def record(start_s, ttft_s=0.1, gap_s=0.01, tokens=11, **fields):
    last_s = start_s + ttft_s + gap_s * (tokens - 1)
    whole = {
        "start_s": start_s,
        "first_s": start_s + ttft_s,
        "last_s": last_s,
        "end_s": last_s,
        "gaps_s": array("f", [gap_s] * (tokens - 1)).tobytes(),
        "input_tokens": 20,
        "output_tokens": tokens,
        "tokens_from": "usage",
    }
    return Record(**whole | fields)


def poisson_queue(seed, rate, count, slots):
    """Each request holds a slot for 0.2 s, so the capacity is 5 a second for each slot."""
    generator, free_s, start_s, records = random.Random(seed), [0.0] * slots, 0.0, []
    gaps_s = [generator.expovariate(1) for _ in range(count)]
    scale = count / rate / sum(gaps_s)
    for gap_s in gaps_s:
        records.append(made := record(start_s, ttft_s=0.1 + max(0, heapq.heappop(free_s) - start_s)))
        heapq.heappush(free_s, made.end_s)
        start_s += gap_s * scale
    return RecordColumns(records)
