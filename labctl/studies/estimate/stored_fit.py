"""Gets the model of a stored run's engine: its calibration, or else a fit to the requests that it recorded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from labctl.core.engine_model import Calibration
from labctl.core.errors import InputError
from labctl.core.records import Record
from labctl.core.results import Point, Run
from labctl.simulate.replay import MeasuredLoad
from labctl.studies.calibrate import Calibrate
from labctl.studies.study_table import spec_of

_FEWEST_REQUESTS = 30
# These bound the work on a large run. They are shared among its points.
_MOST_POINTS, _MOST_REQUESTS, _MOST_TOKENS = 6, 2400, 600_000
# The rest of each point's requests check the fit.
_FITTED_SHARE = 0.7
# A lower share of cached prompt tokens, such as that of a chat template, hardly changes the latencies.
_NEGLIGIBLE_HIT_RATE = 0.1


def calibration_of(run: Run) -> Calibration:
    """Raises InputError if the run gives no model that can be trusted."""
    if not (kind := spec_of(run).request_kind).streams_text:
        raise InputError(f"run {run.id} is of --endpoint {kind.name}, but only generated text can be simulated")
    if any(point.image_tokens or point.acceptance_rate is not None for point in run.points):
        raise InputError(
            f"run {run.id} has images or speculative decoding, which cannot be simulated; use `labctl size`"
        )
    if not run.calibration:
        return _fitted(run)
    if problem := run.calibration.problem:
        raise InputError(
            f"the calibration in run {run.id} does not describe the server: {problem}; measure it with `labctl size`"
        )
    return run.calibration


def engines_per_replica(run: Run) -> int:
    """Under data parallelism, each rank has a scheduler and a KV cache of its own."""
    return count_setting(run, "data_parallel_size") or 1


def replicas_of(run: Run) -> int:
    return count_setting(run, "replicas") or 1


def recorded_points(run: Run) -> dict[int, Point]:
    """The valid points that have records, by their number. Of many, it takes an even spread of throughputs."""
    from labctl.store.record_files import records_path

    numbers = [n for n, each in enumerate(run.points) if each.valid and records_path(Path(run.path), n).exists()]
    numbers.sort(key=lambda number: run.points[number].requests_per_s or 0)
    chosen = np.linspace(0, len(numbers) - 1, min(len(numbers), _MOST_POINTS)).round().astype(int)
    return {numbers[each]: run.points[numbers[each]] for each in chosen}


def first_records(run: Run, number: int, count: int) -> list[Record]:
    from labctl.store import record_files

    path = record_files.records_path(Path(run.path), number)
    try:
        return record_files.read_records(path, count)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def prefix_caching_of(run: Run) -> bool | None:
    """Whether the engine's prefix cache was on. None if the run does not show it."""
    if isinstance(setting := run.engine_settings.get("enable_prefix_caching"), bool):
        return setting
    if any(map(_hit_rate, run.points)):
        return True
    return False if any(_repeats_text(run, each) and _hit_rate(each) == 0 for each in run.points) else None


def had_cache_hits(run: Run) -> bool:
    return any((_hit_rate(each) or 0) > _NEGLIGIBLE_HIT_RATE for each in run.points)


def _fitted(run: Run) -> Calibration:
    from labctl.simulate.fit import fit

    def refusal(reason: str) -> InputError:
        return InputError(f"cannot predict from run {run.id}: {reason}; run `labctl calibrate` on that server")

    if run.study == Calibrate.name:
        raise refusal(f"its calibration did not finish ({run.status})")
    if not (points := recorded_points(run)):
        has_valid_points = any(each.valid for each in run.points)
        raise refusal("it has no per-request records" if has_valid_points else "it has no valid point")
    if any(_has_uncounted_hits(run, each) for each in points.values()):
        raise refusal("its prompts shared prefixes, but its records do not say how many tokens were cached")
    loads = [_measured_load(run, number, point, len(points)) for number, point in points.items()]
    if (requests := sum(int(np.isfinite(each.columns.tpot_s).sum()) for each in loads)) < _FEWEST_REQUESTS:
        raise refusal(f"it has {requests} usable requests, and a fit needs {_FEWEST_REQUESTS}")
    if not all(each.input_tokens.mean for each in points.values()):
        raise refusal("its records do not say how long the prompts were")
    settings: dict[str, Any] = {name: count_setting(run, name) for name in ("max_num_seqs", "max_num_batched_tokens")}
    calibration = fit(loads, settings | {"enable_prefix_caching": prefix_caching_of(run) is not False})
    if not calibration.check:
        raise refusal("none of its later requests finished, so the fit cannot be checked")
    if calibration.problem:
        raise refusal(calibration.problem)
    return calibration


def _measured_load(run: Run, number: int, point: Point, points: int) -> MeasuredLoad:
    from labctl.store import record_files

    most = min(_MOST_REQUESTS, _MOST_TOKENS / (point.output_tokens.mean or 1)) / points
    # Several rounds of the requests that were in flight together are needed, whatever that costs.
    in_flight = (point.requests_per_s or 0) * (point.e2e_ms.mean or 0) / 1000
    records = first_records(run, number, int(max(most, min(5 * in_flight, _MOST_REQUESTS), _FEWEST_REQUESTS)))
    fit_until_s = records[int(_FITTED_SHARE * len(records))].start_s
    if len(records) < point.ok + point.failed:
        records = _cut_off(records)
        finished = [each.start_s for each in records if not each.cause] or [0]
        fit_until_s = finished[int(_FITTED_SHARE * len(finished))]
    telemetry = record_files.telemetry_path(Path(run.path), number)
    return MeasuredLoad(
        records,
        record_files.read_samples(telemetry) if telemetry.exists() else (),
        # A pause between turns leaves a stream idle, so such requests are replayed at their recorded times.
        concurrency=None if spec_of(run).think_time else point.load.concurrency,
        replicas=replicas_of(run) * engines_per_replica(run),
        fit_until_s=fit_until_s,
    )


def _cut_off(records: Sequence[Record]) -> list[Record]:
    """A request that outlasted the last start shared the engine with requests that were not read."""
    last_s = records[-1].start_s
    return [each if each.cause or each.end_s <= last_s else replace(each, cause="unfinished") for each in records]


def count_setting(run: Run, setting: str) -> int | None:
    """An imported run's settings may hold any value."""
    value = run.engine_settings.get(setting)
    return value if type(value) is int and value > 0 else None


def _hit_rate(point: Point) -> float | None:
    return point.cache_hit_rate or point.telemetry.get("prefix_cache_hit_rate", point.cache_hit_rate)


def _repeats_text(run: Run, point: Point) -> bool:
    spec = spec_of(run)
    prefix_share = spec.prefix_tokens / (point.input_tokens.mean or 1)
    return spec.turns > 1 or max(prefix_share, point.repeated_prompts / max(point.ok, 1)) > _NEGLIGIBLE_HIT_RATE


def _has_uncounted_hits(run: Run, point: Point) -> bool:
    """A fit would take cached tokens for computed ones, and so make prompts look cheap."""
    if point.cache_hit_rate or run.engine_settings.get("enable_prefix_caching") is False:
        return False
    hit_rate = _hit_rate(point)
    return _repeats_text(run, point) if hit_rate is None else hit_rate > _NEGLIGIBLE_HIT_RATE
