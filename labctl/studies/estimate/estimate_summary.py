"""The result of `labctl estimate`, as text and tables."""

from collections.abc import Iterator

from labctl.core.engine_model import FitCheck
from labctl.core.formatting import figure
from labctl.core.notation import short_name, text_of
from labctl.core.results import GpuEstimate, ModelEstimate
from labctl.metrics import caveats
from labctl.spec.load import Targets
from labctl.studies.calibrate.calibration_summary import check_text
from labctl.studies.estimate.estimate_tables import MOST_COLUMNS, is_overview, label_of, load_of, rank, tables
from labctl.studies.summary import StudySummary, setting_texts, slo_text


def summarise_estimate(result: ModelEstimate) -> StudySummary:
    lines = [*_basis(result), *_answers(result), *_missing(result), *_overloads(result), *_extrapolations(result)]
    lines += caveats.lines({label_of(result, each): each.notes for each in result.options})
    lines += result.notes
    if any(each.intervals for each in result.options):
        lines.append("A range in brackets allows for the error of the predicted step time.")
    if is_overview(result):
        lines.append(f"Name up to {MOST_COLUMNS} GPUs, or pass --json, to see every figure.")
    first, *more = tables(result)
    return StudySummary(_title(result), list(dict.fromkeys(lines)), first, more)


def _title(result: ModelEstimate) -> str:
    """A report shows only the latest estimate of each title."""
    runs = list(dict.fromkeys(each.run for each in result.options if each.run))
    parts = [result.model + (f" from run {' and '.join(runs)}" if runs else "")]
    parts.append(f"{result.input_tokens} tokens in, {result.output_tokens} tokens out")
    for name, value in result.workload.items():
        text = f"{value:g}" if isinstance(value, float) else short_name(text_of(value))
        parts.append(f"{name.replace('_', ' ')} {text}{' s' if name in ('think_time', 'duration') else ''}")
    parts += setting_texts(result.settings)
    if result.replicas:
        parts.append(f"{result.replicas} replica(s)")
    if result.slo:
        parts.append(slo_text(Targets.restore({"slo": result.slo, "percentile": result.percentile})))
    return f"Estimate: {', '.join(parts)}"


def _basis(result: ModelEstimate) -> Iterator[str]:
    lead = "An estimate, not a measurement: a simulation predicts these figures"
    if result.parameters:
        yield f"{lead} from the model's config and the catalog of GPUs."
        yield (
            f"{result.parameters / 1e9:.3g} billion parameters take {figure(result.weights_gib)} GiB, "
            f"and one request's KV cache takes {figure(result.request_cache_mib)} MiB."
        )
        return
    yield f"{lead} from a calibrated model of the engine."
    for each in result.options:
        yield f"{label_of(result, each)} is calibrated by run {each.run}.{_check(each.check)}"


def _check(check: FitCheck | None) -> str:
    return f" On {check.requests} requests that the model was not fitted to, {check_text(check)}." if check else ""


def _answers(result: ModelEstimate) -> Iterator[str]:
    """For each load, the best option among those whose replicas were chosen to meet the SLO."""
    sized = [each for each in result.options if each.replicas and not each.concurrency]
    if result.replicas or not result.slo:
        return
    for load in dict.fromkeys(map(load_of, sized)):
        best = min(rivals := [each for each in sized if load_of(each) == load], key=rank)
        what = f"{load.rate:g} requests/s" if load.rate else f"the trace at {load}"
        claim = _claim(result, best, rivals)
        cost = f", at {figure(best.cost_per_month)} a month" if best.cost_per_month else ""
        yield f"For {what}: {best.replicas} × {label_of(result, best)}{_gpus_each(best)}{cost}{claim}."


def _gpus_each(option: GpuEstimate) -> str:
    count = (option.gpus or 1) // (option.replicas or 1)
    return f" of {count} GPUs each" if count > 1 else ""


def _claim(result: ModelEstimate, best: GpuEstimate, rivals: list[GpuEstimate]) -> str:
    if len(rivals) == 1:
        return ""
    if not best.cost_per_month:
        return ". That takes the fewest GPUs; pass --price GPU=AMOUNT to rank by cost"
    priced = [each for each in rivals if each.cost_per_month and each is not best]
    claim = ". That is the cheapest" + ("" if len(priced) == len(rivals) - 1 else " of the GPUs that have a price")
    highest = best.intervals["cost_per_month"][1] or float("inf")
    close = [label_of(result, each) for each in priced if (each.intervals["cost_per_month"][0] or 0) <= highest]
    return claim + (f", but {', '.join(close)} may cost as little" if close else "")


def _missing(result: ModelEstimate) -> Iterator[str]:
    misfits = dict.fromkeys(each.gpu for each in result.options if not each.fits)
    is_listed = len(misfits) > MOST_COLUMNS and len(misfits) < len({each.gpu for each in result.options})
    if is_listed:
        yield f"It does not fit on {', '.join(misfits)}."
    names: dict[str, dict[str, None]] = {}
    for each in result.options:
        if each.reason and (each.fits or len(misfits) <= MOST_COLUMNS):
            names.setdefault(each.reason, {})[label_of(result, each)] = None
    for reason, labels in names.items():
        yield f"{', '.join(labels)}: {reason}."
    if len(misfits) > MOST_COLUMNS and not is_listed:
        largest = result.options[-1]
        yield f"It fits on none of these GPUs. On {largest.gpu}, {largest.reason}. Try --set tensor_parallel_size=N."


def _overloads(result: ModelEstimate) -> Iterator[str]:
    if any(each.overloaded for each in result.options):
        yield (
            "Overloaded: the queue would keep growing, so there is no latency, and a throughput is the most that can "
            "be served. Pass more --replicas, or pass --slo in their place to find how many are needed."
        )
    shows_latencies = not (result.slo and is_overview(result))
    if shows_latencies and any(each.intervals.get("ttft_ms", (0, 0))[1] is None for each in result.options):
        yield '"Or more" means that the replicas may be overloaded, within the error of the prediction.'


def _extrapolations(result: ModelEstimate) -> Iterator[str]:
    """A line for each GPU, with the details of the load that lies furthest out."""
    for run in dict.fromkeys(each.run for each in result.options if each.run):
        own = sorted((each for each in result.options if each.run == run), key=lambda each: each.step_error or 0)
        ways = {"the capacity": own[0].capacity_extrapolations} | {str(load_of(e)): e.extrapolations for e in own}
        if beyond := [name for name, each in ways.items() if each]:
            where = f" At {beyond[-1]}:" if len(beyond) > 1 else " There,"
            yield (
                f"{label_of(result, own[0])}: this extrapolates beyond the measured load at {', '.join(beyond)}."
                f"{where} {'; '.join(ways[beyond[-1]])}."
            )
