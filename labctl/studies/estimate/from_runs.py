"""Estimates from the measurements of stored runs. It needs no GPU, no network and no file of the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from labctl.core import gpus
from labctl.core.engine_model import Calibration, EngineModel
from labctl.core.errors import InputError
from labctl.core.notation import key
from labctl.core.results import GpuEstimate, ModelEstimate, Run
from labctl.metrics import caveats
from labctl.store import run_folders
from labctl.studies.estimate import Estimate, prices, stored_fit
from labctl.studies.estimate.deployment import Deployment, engine_settings
from labctl.studies.estimate.prediction import Predictor, at_load
from labctl.studies.estimate.run_workload import workload_for
from labctl.studies.estimate.simulated_workload import SimulatedWorkload
from labctl.studies.study_table import spec_of

# These change only the scheduler, which is simulated. Any other setting may change the step time or the memory.
_SCHEDULER_SETTINGS = {
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "enable_prefix_caching": "prefix_caching",
}
_REQUESTS = 4000


def estimate_from_runs(spec: Estimate, lab_prices: Mapping[str, float]) -> list[ModelEstimate]:
    """Runs of the same model and workload share one estimate, in which they can be compared."""
    runs = list({run.id: run for run in (_find_run(name, spec.results) for name in spec.from_runs)}.values())
    runs = _of_model_and_gpu(spec, runs)
    prices.check_names(spec.price, {run.gpu for run in runs})
    estimates: dict[bytes, ModelEstimate] = {}
    for run in runs:
        result = _estimate(spec, run, lab_prices)
        conditions = msgspec.json.encode(replace(result, options=[], notes=[]))
        if (first := estimates.setdefault(conditions, result)) is not result:
            first.options += result.options
    return list(estimates.values())


def _find_run(name: str, results: Path | None) -> Run:
    if (folder := Path(name).expanduser().absolute()).is_dir():
        where, (runs, errors) = folder, run_folders.list_runs(folder)
    else:
        runs, errors = run_folders.list_runs(where := run_folders.root(results))
        runs, errors = [run for run in runs if name in run.id], [each for each in errors if name in each]
    if len(runs) > 1:
        raise InputError(f"--from {name} matches {len(runs)} runs, such as {runs[-1].id} and {runs[-2].id}; name one")
    if not runs:
        missing = "holds no run" if where == folder else f"has no run {name}, and there is no such folder"
        raise InputError(errors[0] if errors else f"--from: {where} {missing}; `labctl runs` lists the runs")
    return runs[0]


def _of_model_and_gpu(spec: Estimate, runs: list[Run]) -> list[Run]:
    """--model and --gpu can only choose among the runs."""
    chosen = [run for run in runs if not spec.model or run.model in spec.model]
    others = [f"--model {each}" for each in spec.model if each not in [run.model for run in runs]]
    others += [f"--gpu {each}" for each in spec.gpu if not gpus.meant_by(each, [run.gpu for run in chosen])]
    if others:
        measured = " and ".join(dict.fromkeys(f"{run.model} on {run.gpu}" for run in runs))
        raise InputError(
            f"{others[0]} does not apply with --from, because a calibration holds only for what it measured: "
            f"{measured}; run `labctl calibrate` for that, or leave out --from to estimate from the catalog"
        )
    return [run for run in chosen if not spec.gpu or gpus.name_for(run.gpu, spec.gpu)]


def _estimate(spec: Estimate, run: Run, lab_prices: Mapping[str, float]) -> ModelEstimate:
    settings = _settings(spec, run)
    calibration, workload = stored_fit.calibration_of(run), workload_for(spec, run)
    model, replicas = _with_settings(calibration.model, settings, run), stored_fit.replicas_of(run)
    # Without --set, labctl gives an engine only the context that the run needs. That is not the model's limit.
    if "max_model_len" in map(key, spec_of(run).set):
        workload.check_context(stored_fit.count_setting(run, "max_model_len"))
    option = GpuEstimate(gpu=run.gpu, fits=True, basis="calibrated", run=run.id, check=calibration.check)
    option.notes = _notes(run, calibration, model, workload, settings)
    option.max_concurrency = model.cache_tokens // workload.request_tokens if model.cache_tokens else None
    if model.cache_tokens and workload.longest_tokens > model.cache_tokens:
        option.fits, option.max_concurrency = False, 0
        option.reason = (
            f"{workload.longest.what} needs {workload.longest_tokens:,} tokens with its answer, "
            f"but the KV cache holds about {model.cache_tokens:,}"
        )
        options = [at_load(option, load) for load in workload.loads]
    else:
        count = max(1, run.gpu_count // replicas)
        price = (
            prices.price_of(run.gpu, spec.price, count)
            or (run.price_per_hour and run.price_per_hour / replicas)
            or prices.price_of(run.gpu, lab_prices, count)
        )
        # A stored calibration describes all that is behind one endpoint as one engine.
        engines = 1 if run.calibration else stored_fit.engines_per_replica(run)
        deployment = Deployment(model, count, engines, price, calibration)
        options = Predictor(deployment, workload.simulator(_REQUESTS)).options(option, workload.loads, spec.replicas)
    return workload.estimate_of(run.model, settings, options)


def _settings(spec: Estimate, run: Run) -> dict[str, Any]:
    settings = engine_settings(spec)
    for name, value in settings.items():
        if name not in _SCHEDULER_SETTINGS and value != run.engine_settings.get(name):
            raise InputError(
                f"--set {name} may change the engine's speed or memory, so run {run.id} cannot predict it; "
                f"run `labctl calibrate` with it. With --from, --set takes {', '.join(_SCHEDULER_SETTINGS)}"
            )
    return settings


def _with_settings(model: EngineModel, settings: Mapping[str, Any], run: Run) -> EngineModel:
    changes = {field: settings[name] for name, field in _SCHEDULER_SETTINGS.items() if name in settings}
    changed = replace(model, **changes)
    if changed != model and not model.batches:
        raise InputError(
            f"run {run.id} shows no batching, so --set cannot be predicted; run `labctl calibrate` with it"
        )
    return changed


def _notes(
    run: Run, calibration: Calibration, model: EngineModel, workload: SimulatedWorkload, settings: Mapping[str, Any]
) -> list[str]:
    """What the prediction assumes, because the run does not show it."""
    notes = [f"{caveats.NONSENSE.capitalize()}."] if run.output_check_failed else []
    context = stored_fit.count_setting(run, "max_model_len") or 2 * calibration.covered.longest_input
    if workload.longest_tokens > context:
        notes.append(f"The run does not show whether the model's context holds {workload.longest_tokens:,} tokens.")
    if model.max_num_batched_tokens > calibration.model.max_num_batched_tokens:
        notes.append(
            f"Steps of more than {calibration.model.max_num_batched_tokens:,} tokens were not measured, "
            "so their time is an extrapolation."
        )
    if workload.shares_prefixes and model.prefix_caching:
        is_known = run.calibration or "enable_prefix_caching" in settings or stored_fit.prefix_caching_of(run)
        if not is_known:
            notes.append("The run does not show whether the prefix cache is on. This assumes that it is.")
        if not model.cache_tokens and not workload.source.workload.prefix_tokens:
            notes.append("The size of the KV cache is not known. This assumes that no cached prefix is evicted.")
    if workload.is_recorded and stored_fit.had_cache_hits(run):
        notes.append("The run's prompts shared prefixes, but the simulated ones share none; see --prefix-tokens.")
    if not model.batches:
        notes.append("The server behaved like a plain queue, so this assumes that streams do not slow each other.")
    return notes
