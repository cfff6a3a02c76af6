"""The result of `labctl size`, as text and a table."""

from collections.abc import Iterator

from labctl.core.formatting import TextTable, figure, share
from labctl.core.notation import short_name
from labctl.core.results import Interval, Run
from labctl.metrics import caveats
from labctl.studies.calibrate.calibration_summary import check_text
from labctl.studies.size import Size
from labctl.studies.size.recommendation import Candidate, Sizing
from labctl.studies.summary import StudySummary, slo_text

_WARNINGS_SHOWN = 8


def summarise_sizing(result: Sizing) -> StudySummary:
    models = list(dict.fromkeys(each.model for each in result.options))

    def name(option: Candidate) -> str:
        return f"{option.label} {short_name(option.model)}" if len(models) > 1 else option.label

    columns = {
        "variant" if any(each.variant for each in result.options) else "GPU": [name(each) for each in result.options],
        "req/s": [figure(each.capacity_per_s) for each in result.options],
        "interval": [_interval(each.capacity_interval) for each in result.options],
        "limited by": [each.binding or "-" for each in result.options],
    }
    if result.rate:
        columns["replicas"] = [str(each.replicas or "-") for each in result.options]
        columns["headroom"] = ["-" if each.headroom is None else f"{each.headroom:.0%}" for each in result.options]
        columns["cost/month"] = [figure(each.cost_per_month) for each in result.options]
    if any(each.quality for each in result.options):
        columns["agreement"] = [_agreement(each) for each in result.options]
    lines = list(_recommendation(result, name(result.options[0])))
    lines[0] = f"Workload {result.workload}. {lines[0]}" if result.workload else lines[0]
    lines += [f"{name(each)}: {each.problem}." for each in result.options if each.problem]
    runs = {run.id: run for run in result.searches}
    lines += [f"{name(each)}: {_basis(runs[str(each.run)])}." for each in result.options if each.basis == "verified"]
    lines += caveats.lines({name(each): _shown_warnings(each) for each in result.options})
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    subject = ", ".join(filter(None, (*models, result.workload)))
    return StudySummary(
        f"Size: {subject}, {slo_text(Size.restore(result.searches[0].spec))}",
        lines,
        TextTable(list(columns), rows, (0, 3)),
    )


def _agreement(option: Candidate) -> str:
    if not option.quality:
        return "-"
    return "reference" if option.quality.is_reference else share(option.quality.agreement)


def _basis(run: Run) -> str:
    assert run.capacity and run.capacity.verification
    point = run.points[-1]
    return (
        f"the capacity is simulated, with a model that was verified by measurement at {figure(point.load.rate)} "
        f"requests/s. There {share(point.slo_attainment)} of {point.ok + point.failed:,} requests met the SLO; before "
        f"it was corrected by them, {check_text(run.capacity.verification)}"
    )


def _shown_warnings(option: Candidate) -> list[str]:
    more = len(option.warnings) - _WARNINGS_SHOWN
    return option.warnings[:_WARNINGS_SHOWN] + ([f"--json lists {more} more."] if more > 0 else [])


def _recommendation(result: Sizing, name: str) -> Iterator[str]:
    if not (best := result.best):
        yield "Nothing can be recommended."
        return
    alternatives = [each for each in result.options[1:] if not each.problem]
    if result.rate and best.replicas and best.gpus:
        each = f" of {best.gpus // best.replicas} GPUs each" if best.gpus > best.replicas else ""
        cost = f", at {figure(best.cost_per_month)} a month" if best.cost_per_month else ""
        confirmation = ", confirmed by measurement" if best.confirmed else ""
        yield f"For {result.rate:g} requests/s: {best.replicas} × {name}{each}{cost}{confirmation}."
        if best.replicas > 1 and not best.confirmed:
            yield f"Only one replica was measured. The capacity of {best.replicas} replicas is an estimate."
        if not best.confirmed and (most := best.replicas_interval[1]) != best.replicas:
            yield (
                f"At the low end of the capacity's interval, {most or 'more'} replicas are needed. "
                "A longer --time-limit narrows the interval."
            )
    else:
        lead = "" if not alternatives else f", the most {'for its price' if result.ranked_by == 'cost' else 'per GPU'}"
        yield f"{name} sustains {figure(best.capacity_per_s)} requests/s{lead}. Pass --rate to get a replica count."
        if alternatives:
            yield "This ranking assumes full use of each GPU. At a lower load, another may cost less."
    if result.ranked_by == "gpus":
        yield "A price is missing, so the ranking is by the number of GPUs. Pass --price GPU=AMOUNT to rank by cost."


def _interval(interval: Interval) -> str:
    return " to ".join(map(figure, interval)) if any(interval) else "-"
