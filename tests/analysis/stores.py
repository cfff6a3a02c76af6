"""Stores of simulated runs, for tests and benchmarks of what reads a store."""

from labctl.core.results import Capacity, GpuEstimate, Load, ModelEstimate, Run, Trial, Tuning
from labctl.metrics import point_summary
from labctl.metrics.telemetry import TelemetrySample
from labctl.store import estimates, record_files, run_folders
from tests.metrics.queues import poisson_queue
from tests.specs import parse_spec


def add_run(
    store, gpu="l4", slots=2, rates=(2, 6, 20), count=200, seed=0, price=None, model="org/m", change=None, **spec
):
    """Its capacity is 5 requests a second for each slot. `change` may alter the run before it is saved."""
    fields = {"model": model, "gpu": gpu, "rate": list(rates), "input_tokens": 20, "output_tokens": 11} | spec
    parsed = parse_spec(fields)
    run = Run(model=model, gpu=gpu, engine="vllm", tool="builtin", seed=seed, spec=parsed.public(), status="complete")
    run.price_per_hour, run.engine_settings = price, dict(parsed.set)
    with run_folders.RunFolder(store, run) as folder:
        for number, rate in enumerate(rates):
            columns = poisson_queue(f"{seed} {rate}", rate, count, slots)
            point = point_summary.summarise(columns, Load(rate=rate), parsed.slo, parsed.percentile, price)
            point.telemetry["joules_per_token"] = 50 * slots / point.output_tokens_per_s
            run.points.append(point)
            record_files.write_records(record_files.records_path(folder.path, number), columns.records)
            samples = [
                TelemetrySample(time_s, "gpu_use", min(1, rate / slots / 5)) for time_s in range(int(count / rate) + 1)
            ]
            record_files.write_samples(record_files.telemetry_path(folder.path, number), samples)
        if change:
            change(run)
        folder.save()
    return run


def add_searches(store):
    """What `size`, `tune` and `estimate` leave."""

    def capacity(per_s):
        return Capacity(
            per_s=per_s, interval=(0.97 * per_s, 1.03 * per_s), binding="ttft", ended="it was precise", seconds=9
        )

    def sized(run):
        run.study, run.capacity, run.spec["rate"] = "size", capacity(8), [30]

    def tuned(run):
        trials = [
            Trial(number=n, settings={"max_num_seqs": n} if n else {}, capacity=capacity(8 + n), score=8 + n)
            for n in range(3)
        ]
        run.study, run.points, run.spec["space"] = "tune", [], {"max_num_seqs": {"choices": [1, 2]}}
        run.tuning = Tuning(
            trials=trials, winner=capacity(10), defaults=capacity(8), gain=0.25, gain_interval=(0.2, 0.3)
        )
        run.tuning.improved, run.tuning.best_settings = True, trials[-1].settings

    for change in (sized, tuned):
        add_run(store, price=1, slo="ttft=500ms", change=change)
    sizes = {"input_tokens": 20, "output_tokens": 11, "parameters": 10**9, "weights_gib": 2, "request_cache_mib": 1}
    estimates.save(
        store,
        ModelEstimate(model="org/m", settings={}, options=[GpuEstimate(gpu="l4", fits=True, concurrency=1)], **sizes),
    )
