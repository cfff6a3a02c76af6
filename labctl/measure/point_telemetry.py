"""Adds the engine's and the GPU's readings to a point, and checks the point's latencies against them."""

from collections.abc import Iterator
from typing import NamedTuple

from labctl.core.point_figures import tokens_per_s
from labctl.core.results import Point
from labctl.metrics import engine_timings, telemetry
from labctl.metrics.columns import RecordColumns
from labctl.serving.server import Server


class TelemetryCheck(NamedTuple):
    # The readings to store with the point.
    samples: list[telemetry.TelemetrySample]
    problems: list[str]
    warnings: list[str]


def add_telemetry(
    point: Point, columns: RecordColumns, server: Server, samples: list[telemetry.TelemetrySample]
) -> TelemetryCheck:
    problems: list[str] = []
    warnings = list(_missing_metric_warnings(server, samples)) if point.ok else []
    if lag_s := server.gpu_readings_lag_s:  # Earlier readings may be from before the point began.
        kept = [each for each in samples if each.time_s >= lag_s or not each.metric.startswith("gpu_")]
        if _has_gpu_readings(samples) and not _has_gpu_readings(kept):
            warnings.append(f"no GPU readings: the point was shorter than dcgm_interval, which is {lag_s:g} s")
        samples = kept

    per_request = _per_request(samples, point.texts_per_request or 1)
    figures = telemetry.summarise(per_request, point.window)
    growth = {name: figures.pop(name) for name in engine_timings.COUNTERS if name in figures}
    engine_s, compared = _engine_means_s(per_request, columns)
    point.telemetry = figures | {f"engine_{name}_ms": mean_s * 1000 for name, mean_s in engine_s.items()}
    if "engine_e2e_count" in growth:
        point.telemetry["engine_requests"] = growth["engine_e2e_count"]
    if (power_w := point.telemetry.get("gpu_power_w_mean")) and (throughput := tokens_per_s(point)):
        point.telemetry["joules_per_token"] = power_w / throughput
    if point.acceptance_rate is None:
        point.acceptance_rate = telemetry.acceptance_rate(figures)
    if point.cache_hit_rate is None:
        point.cache_hit_rate = point.telemetry.get("prefix_cache_hit_rate")

    if gap := engine_timings.find_gap(engine_s, compared, point.load, remote=server.external):
        # With --url these are still the latencies that users see. Otherwise they would be mistaken for the GPU's.
        (warnings if server.external else problems).append(_describe_gap(gap, point, server))
    elif growth and not engine_s and not server.external and point.ok >= engine_timings.FEWEST_REQUESTS:
        warnings.append(
            "the latencies could not be checked against the engine's own: its metrics counted "
            f"{growth.get('engine_e2e_count', 0):.0f} finished requests, but labctl counted {point.ok}"
        )
    return TelemetryCheck(samples, problems, warnings)


def _per_request(samples: list[telemetry.TelemetrySample], texts: int) -> list[telemetry.TelemetrySample]:
    """An engine counts each text of a batch as a request. This scales its latency counters to labctl's requests."""
    return [
        each._replace(value=each.value / texts) if each.metric in engine_timings.COUNTERS else each for each in samples
    ]


def _engine_means_s(
    samples: list[telemetry.TelemetrySample], columns: RecordColumns
) -> tuple[dict[str, float], RecordColumns]:
    """The engine's mean latencies, and the client's records of the same requests."""
    counts = [(each.time_s, each.value) for each in samples if each.metric == "engine_e2e_count"]
    if (start_s := engine_timings.matching_start_s(counts, columns)) is None:
        return {}, columns
    if columns.end_s.min() <= start_s:
        columns = RecordColumns(record for record in columns.records if record.end_s > start_s)
    growth = telemetry.summarise((each for each in samples if each.time_s >= start_s), window=None)
    return engine_timings.means_s(growth, columns), columns


def _missing_metric_warnings(server: Server, samples: list[telemetry.TelemetrySample]) -> Iterator[str]:
    """Explains each expected metric that has no readings, once for each server."""
    present = {sample.metric for sample in samples}
    for metric in [metric for metric in server.expected_telemetry if metric not in present]:
        yield server.expected_telemetry.pop(metric)()


def _has_gpu_readings(samples: list[telemetry.TelemetrySample]) -> bool:
    return any(sample.metric.startswith("gpu_") for sample in samples)


def _describe_gap(gap: engine_timings.LatencyGap, point: Point, server: Server) -> str:
    suspects, advice = ["the engine's front end"], []
    if not point.workers:  # Another tool sent the load, and does not report its own delays.
        suspects.append("the load tool")
        advice.append("use --tool builtin")
    if server.external:
        suspects += ["a router", "the network"]
        advice += ["give the front end and any router more CPU", "measure from closer to the engine"]
    else:
        if server.settings.get("replicas", 1) > 1:
            suspects.append("the router")
            advice.append("measure one replica, which needs no router")
        advice += ["add cores with --resources cpu=N", "add front ends with --set api_server_count=N"]
    return (
        f"the bottleneck is {' or '.join(suspects)}, not the GPU: mean {gap.metric} was {gap.client_s * 1000:.1f} ms "
        f"at the client but {gap.engine_s * 1000:.1f} ms inside the engine; {', or '.join(advice)}"
    )
