"""The tables of an estimate. A few GPUs get every figure, in columns. Many get their main figures, in rows."""

from collections import Counter
from collections.abc import Callable, Sequence

from labctl.core.formatting import TextTable, figure, share
from labctl.core.results import GpuEstimate, Interval, Load, ModelEstimate

# More columns with intervals would make a table too wide.
MOST_COLUMNS = 3
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "e2e"}
_COUNTS = ("cache GiB", "max streams")

Cell = Callable[[GpuEstimate], str]


def load_of(option: GpuEstimate) -> Load:
    return Load(rate=option.rate, concurrency=option.concurrency, speed=option.speed)


def label_of(result: ModelEstimate, option: GpuEstimate) -> str:
    """The GPU's name, with the end of the run's id if several runs share that name."""
    runs = Counter(gpu for gpu, _ in {(each.gpu, each.run) for each in result.options})
    return f"{option.gpu} {str(option.run).rpartition('-')[2]}" if runs[option.gpu] > 1 else option.gpu


def is_overview(result: ModelEstimate) -> bool:
    return len({(each.gpu, each.run) for each in result.options if each.fits}) > MOST_COLUMNS


def with_interval(value: float | None, interval: Interval, text: Callable[[float | None], str] = figure) -> str:
    low, high = interval
    if value is None or low is None or text(low) == text(high):
        return text(value)
    return f"{text(value)} ({text(low)} {'or more' if high is None else f'to {text(high)}'})"


def tables(result: ModelEstimate) -> list[TextTable]:
    if not (options := [each for each in result.options if each.fits]):
        return [
            TextTable(["GPU", "fits"], [[gpu, "no"] for gpu in dict.fromkeys(e.gpu for e in result.options)], (0, 1))
        ]
    loads = list(dict.fromkeys(map(load_of, options)))
    by_load = [[each for each in options if load_of(each) == load] for load in loads]
    if is_overview(result):
        return [_overview(result, each) for each in by_load]
    if len(by_load[0]) > 1:
        return [_details(result, str(load_of(e[0])), e, lambda option: label_of(result, option)) for e in by_load]
    groups = [options[first : first + MOST_COLUMNS] for first in range(0, len(options), MOST_COLUMNS)]
    return [_details(result, options[0].gpu, each, lambda option: str(load_of(option))) for each in groups]


def _details(result: ModelEstimate, corner: str, options: Sequence[GpuEstimate], heading: Cell) -> TextTable:
    rows = [[name, *map(cell, options)] for name, cell in _figures(result, options).items()]
    return TextTable([corner, *map(heading, options)], rows, tuple(range(len(options) + 1)))


def _overview(result: ModelEstimate, options: Sequence[GpuEstimate]) -> TextTable:
    load, cells = load_of(options[0]), _figures(result, options)
    if result.slo and (load.concurrency or result.replicas):
        names = ["capacity req/s", "limited by", "in SLO", "verdict"]
    elif result.slo:
        names, options = ["capacity req/s", "limited by", "replicas", "cost/month"], sorted(options, key=rank)
    else:
        names = [*(_COUNTS if load.concurrency else ["tok/s"]), "TTFT p50 ms", "TPOT p50 ms"]
        cells["tok/s"] = lambda each: figure(each.output_tokens_per_s)
        ttft = cells.get("TTFT p50 ms", _verdict)
        cells["TTFT p50 ms"] = lambda each: "overloaded" if each.overloaded else ttft(each)
    names = [name for name in names if name in cells]
    rows = [[label_of(result, each), *(cells[name](each) for name in names)] for each in options]
    aligned_left = [index for index, name in enumerate(names, 1) if name not in (*_COUNTS, "tok/s")]
    return TextTable([f"GPU at {load}", *names], rows, (0, *aligned_left))


def rank(option: GpuEstimate) -> tuple[float, float, float]:
    """The cheapest comes first. Those without a price follow, by their number of GPUs."""
    return option.cost_per_month or float("inf"), option.gpus or float("inf"), -(option.capacity_per_s or 0)


def _figures(result: ModelEstimate, options: Sequence[GpuEstimate]) -> dict[str, Cell]:
    """The figures that any of these options has, by their headings."""

    def of(name: str, text: Callable[[float | None], str] = figure) -> Cell:
        return lambda each: with_interval(getattr(each, name), each.intervals.get(name, (None, None)), text)

    cells: dict[str, Cell] = {
        "cache GiB": lambda each: figure(each.cache_gib),
        "max streams": lambda each: _count(each.max_concurrency),
        "capacity req/s": lambda each: with_interval(each.capacity_per_s, each.capacity_interval),
        "limited by": lambda each: each.binding or "-",
        "replicas": lambda each: with_interval(each.replicas, each.replicas_interval, _count),
        "cost/month": of("cost_per_month"),
        "req/s": of("requests_per_s"),
        "tok/s": of("output_tokens_per_s"),
    }
    for name, title in _LATENCIES.items():
        cells[f"{title} p50 ms"] = of(f"{name}_ms")
        cells[f"{title} p{result.percentile:g} ms"] = of(f"{name}_tail_ms")
    cells |= {"in SLO": of("slo_attainment", share), "verdict": _verdict}
    return {name: cell for name, cell in cells.items() if any(cell(each) != "-" for each in options)}


def _count(value: float | None) -> str:
    return "-" if value is None else str(value)


def _verdict(option: GpuEstimate) -> str:
    if option.overloaded:
        return "overloaded"
    if option.slo_attainment is None:
        return "-"
    return {True: "meets SLO", False: "misses SLO", None: "may miss SLO"}[option.slo_met]
