"""What `estimate`, `size` and `tune` found, as text and a table. The commands and every report lay out these."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from labctl.core.formatting import Table, figure
from labctl.core.notation import short_name, text_of
from labctl.core.results import Capacity, Estimate, Interval, Run
from labctl.metrics import caveats
from labctl.studies.size.recommendation import Option, Sizing

_TRIALS_SHOWN = 8
_WARNINGS_SHOWN = 8
_SETBACKS = ("pruned", "crashed", "invalid", "skipped")


class Finding(NamedTuple):
    title: str
    # The answer, then what the reader must know to trust it.
    lines: list[str]
    table: Table


def of_estimate(found: Estimate) -> Finding:
    rows = [
        [
            *(each.gpu, "yes" if each.fits else "no", figure(each.cache_gib), str(each.max_concurrency)),
            *(str(each.concurrency), figure(each.ttft_ms), figure(each.tpot_ms)),
        ]
        for each in found.options
    ]
    lines = [
        f"An estimate, not a measurement: {found.parameters / 1e9:.3g} billion parameters take "
        f"{figure(found.weights_gib)} GiB, and a request's cache {figure(found.request_cache_mib)} MiB."
    ]
    lines += dict.fromkeys(f"{each.gpu}: {each.reason}." for each in found.options if each.reason and len(rows) < 8)
    header = ["GPU", "fits", "cache GiB", "max streams", "at streams", "TTFT ms", "TPOT ms"]
    title = f"{found.model}, {found.input_tokens} tokens in, {found.output_tokens} tokens out"
    return Finding(", ".join([f"Estimate: {title}", *spelt(found.settings)]), lines, Table(header, rows, (0, 1)))


def of_sizing(found: Sizing) -> Finding:
    models = list(dict.fromkeys(each.model for each in found.options))

    def name(option: Option) -> str:
        return f"{option.gpu} {short_name(option.model)}" if len(models) > 1 else option.gpu

    columns = {
        "GPU": [name(each) for each in found.options],
        "req/s": [figure(each.capacity_per_s) for each in found.options],
        "interval": [_interval(each.capacity_interval) for each in found.options],
        "bound by": [each.binding or "-" for each in found.options],
    }
    if found.rate:
        columns["replicas"] = [str(each.replicas or "-") for each in found.options]
        columns["headroom"] = ["-" if each.headroom is None else f"{each.headroom:.0%}" for each in found.options]
        columns["cost/month"] = [figure(each.cost_per_month) for each in found.options]
    lines = list(_recommendation(found, name(found.options[0])))
    lines += [f"{name(each)}: {each.problem}." for each in found.options if each.problem]
    lines += caveats.lines({name(each): _shown_warnings(each) for each in found.options})
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Finding(
        f"Size: {', '.join(models)}, {_target(next(run for run in found.runs if run.study == 'size'))}",
        lines,
        Table(list(columns), rows, (0, 3)),
    )


def _shown_warnings(option: Option) -> list[str]:
    more = len(option.warnings) - _WARNINGS_SHOWN
    return option.warnings[:_WARNINGS_SHOWN] + ([f"--json lists {more} more."] if more > 0 else [])


def _recommendation(found: Sizing, name: str) -> Iterator[str]:
    if not (best := found.best):
        yield "Nothing can be recommended."
        return
    rivals = [each for each in found.options[1:] if not each.problem]
    if found.rate and best.replicas and best.gpus:
        each = f" of {best.gpus // best.replicas} GPUs each" if best.gpus > best.replicas else ""
        cost = f", at {figure(best.cost_per_month)} a month" if best.cost_per_month else ""
        proof = ", confirmed by measurement" if best.confirmed else ""
        yield f"For {found.rate:g} requests/s: {best.replicas} × {name}{each}{cost}{proof}."
        if best.replicas > 1 and not best.confirmed:
            yield f"One replica was measured; that {best.replicas} carry {best.replicas} times as much is an estimate."
        if not best.confirmed and (most := best.replicas_interval[1]) != best.replicas:
            yield f"At the low end of its interval it takes {most or 'more'}; a longer --time-limit narrows that."
    else:
        merit = "" if not rivals else f", the most for its {'price' if found.ranked_by == 'cost' else 'GPUs'}"
        yield f"{name} carries {figure(best.capacity_per_s)} requests/s{merit}. --rate gives the replicas for a load."
        if rivals:
            yield "This ranking assumes full use of each GPU. At a lower load, another may cost less."
    if found.ranked_by == "gpus":
        yield "Without a price for each GPU, they are ranked by how many it takes: pass --price GPU=AMOUNT."


def of_tuning(run: Run) -> Finding:
    assert run.tuning
    found = run.tuning
    finished = sorted(found.trials, key=lambda trial: -trial.score)
    shown = sorted(
        [*finished[:_TRIALS_SHOWN], *(each for each in finished[_TRIALS_SHOWN:] if not each.settings)],
        key=lambda trial: -trial.score,
    )
    names = list(run.spec["space"])
    rows = [
        [
            str(trial.number + 1),
            figure(trial.capacity.per_s if trial.capacity and not trial.capacity.problems else None),
            trial.outcome if trial.settings else "defaults",
            *(text_of((found.default_settings | trial.settings).get(name, "-")) for name in names),
        ]
        for trial in shown
    ]
    header = [
        "trial",
        "req/s",
        "",
        *(name.removeprefix("max_num_").removesuffix("_size").removeprefix("gpu_") for name in names),
    ]
    outcomes = [trial.outcome for trial in found.trials]
    counts = ", ".join(f"{outcomes.count(each)} {each}" for each in _SETBACKS if each in outcomes)
    lines = [_gain(run), f"{len(outcomes)} trials{f' ({counts})' if counts else ''}; the best are below.", *run.notes]
    for outcome, words in (("crashed", "A crash"), ("invalid", "An invalid trial"), ("skipped", "Not started")):
        messages = [each.message.partition("\n")[0] for each in found.trials if each.outcome == outcome]
        lines += [f"{words}: {message}" for message in dict.fromkeys(messages)][:3]
    return Finding(f"Tune: {run.model} on {run.gpu}, {_target(run)}", lines, Table(header, rows, (2,)))


def _gain(run: Run) -> str:
    assert run.tuning
    found, options = run.tuning, " ".join(f"--set {each}" for each in spelt(run.tuning.best_settings))
    if found.problem:
        return f"Nothing can be recommended: {found.problem}."
    if run.output_check_failed and found.best_settings:
        return "Nothing can be recommended: the model produced nonsense in the output check of at least one trial."
    if found.winner and found.winner.problems:
        return f"Keep the defaults: the second measurement of the best trial was not valid: {found.winner.problems[0]}."
    if not (found.winner and found.winner.per_s):
        if not any(trial.score for trial in found.trials):
            return "No settings met the SLO."
        return "No trial beat the defaults." if run.status == "complete" else "The search has not finished."
    if found.defaults and found.defaults.problems:
        choice = f"{options} carries {_carried(found.winner)}" if found.best_settings else "Keep the defaults"
        return (
            f"{choice}. The gain is unknown, as the defaults' measurement was not valid: {found.defaults.problems[0]}."
        )
    if found.gain is None or not found.defaults:
        return f"The defaults do not meet the SLO; {options} carries {_carried(found.winner)}."
    low, high = (f"{end or 0:+.0%}" for end in found.gain_interval)
    each = " for each GPU" if run.spec["objective"] == "cost" and "tensor_parallel_size" in run.spec["space"] else ""
    figures = f"{_carried(found.winner)} against {_carried(found.defaults)}"
    if found.improved:
        return f"{options} gains {found.gain:.0%}{each} ({low} to {high}) over the defaults: {figures}."
    choice = f"{options} is the better guess" if found.best_settings else "Keep the defaults"
    return f"No gain beyond the noise ({low} to {high}): {figures}. {choice}."


def spelt(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={text_of(value)}" for name, value in settings.items()]


def _carried(capacity: Capacity) -> str:
    return f"{figure(capacity.per_s)} requests/s"


def _interval(interval: Interval) -> str:
    return " to ".join(map(figure, interval)) if any(interval) else "-"


def _target(run: Run) -> str:
    limits = ", ".join(f"{name} ≤ {limit}" for name, limit in run.spec["slo"].items())
    return f"{run.spec['percentile']:g}% of requests within {limits}"
