"""Runs the trials of a tuning on real engines, and stores what they show."""

import contextlib
import dataclasses
import functools
import json
import math
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from labctl.cluster import shared_state
from labctl.core.engine_model import Calibration
from labctl.core.errors import InputError
from labctl.core.results import Capacity, Tuning
from labctl.files.atomic import digest, write
from labctl.measure.experiment import Experiment
from labctl.serving.server import TunableSite
from labctl.simulate.capacity import Traffic
from labctl.simulate.requests import RequestSource
from labctl.store import run_folders
from labctl.studies.size.capacity_search import SearchGoal
from labctl.studies.size.probes import measure_capacity
from labctl.studies.summary import setting_texts
from labctl.studies.tune import DEFAULT_TRIALS, Tune, journal
from labctl.studies.tune.planner import Planner
from labctl.studies.tune.predictor import TuningTarget
from labctl.studies.tune.tuner import Budget, Tuner

_REASONS_SHOWN = 3
# The options that may differ when a search is resumed.
_MAY_CHANGE = ("seed", "trials", "time_limit", "budget", "deadline", "parallel", "price", "tag", "prompts", "trace")


def run_search(spec: Tune, experiment: Experiment) -> None:
    run, (tuner, budget) = experiment.run, _prepare(spec, experiment)
    if done := tuner.journal.trials():
        experiment.progress.say(f"Resuming after {len(done)} trial(s)")
    try:
        tuner.search_to_the_end(budget.allows)
    finally:
        tuning = tuner.so_far()
        run.tuning = tuning if tuning.trials else None
        for reason, settings in list(tuner.planner.dropped.items())[:_REASONS_SHOWN]:
            example = " ".join(setting_texts(settings))
            run.notes.append(f"Impossible settings were not tried, such as {example}: {reason}.")
    assert run.tuning
    if not budget.allows(run.tuning.trials, 0) and (run.tuning.simulated or len(run.tuning.trials) == 1):
        run.notes.append("--trials, --time-limit or --budget ended the search, so better settings may exist.")
    run.tuning.importance = tuner.journal.importance()
    experiment.save()
    tuner.remeasure(run.tuning)
    run.engine_settings = _recommended_settings(run.tuning)
    recommended = (each for each in tuning.trials if each.settings == tuning.best_settings)
    run.calibration = next((each.usable_calibration for each in recommended), None)
    experiment.save()
    # Only a search that was cut off is resumed, because a later one may meet another engine or machine.
    shutil.copyfile(tuner.journal.folder / journal.FILE, experiment.path / journal.FILE)
    shutil.rmtree(tuner.journal.folder, ignore_errors=True)


def run_as_extra_worker(spec: Tune, experiment: Experiment, pointer: Path, worker: int) -> None:
    """Runs trials beside the first worker, whose run `pointer` leads to. Its own run is thrown away.

    It ends as soon as there is nothing for it to start, so it holds no GPU while it waits for a calibration.
    """

    def has_ended() -> bool:
        return pointer.exists() and bool(shared_state.run_at(pointer).tuning)

    if has_ended():
        return
    with tempfile.TemporaryDirectory() as store, experiment.recording(Path(store)):
        tuner, budget = _prepare(spec, experiment, worker)
        with contextlib.suppress(FileNotFoundError):  # The search has ended, and its journal is gone.
            tuner.search(lambda done, running: not has_ended() and budget.allows(done, running))
    if experiment.error:
        raise experiment.error


def write_results(spec: Tune, experiment: Experiment) -> None:
    from labctl.store import run_plots
    from labctl.studies.tune.tuning_plot import tuning

    run, folder = experiment.run, experiment.path
    run_plots.save(tuning(run), folder / "plots" / "tuning.png")
    if run.tuning and not (run.error or run.problems) and _recommended_settings(run.tuning):
        write(folder / "best.json", json.dumps(spec.public()["set"] | run.tuning.best_settings, indent=2) + "\n")
        for name, text in _site(experiment).deployment_files(run.engine_settings).items():
            write(folder / name, text)


class _EngineTrials:
    """Starts an engine for each trial."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    @property
    def now_s(self) -> float:
        return time.monotonic()

    def gpus(self, settings: Mapping[str, Any]) -> int:
        return self._experiment.site.gpus_for(settings)

    def capacity(
        self, settings: Mapping[str, Any], goal: SearchGoal, final: bool
    ) -> tuple[Capacity, Calibration | None]:
        """Only the latest engine's log is kept, and no trial's records, so a long search takes no more disk."""
        shutil.rmtree(self._experiment.path / "logs", ignore_errors=True)
        with self._experiment.load_tester(settings) as tester:
            # All trials get the same arrivals, which makes them easier to compare. A winner must win on others too.
            if final:
                tester.workload = dataclasses.replace(tester.workload, seed=tester.workload.seed + 10**6)
            capacity, calibration = measure_capacity(tester, goal)
        capacity.engine_settings = tester.server.settings
        return capacity, calibration


def _site(experiment: Experiment) -> TunableSite:
    """This study has no --url, so its site always starts an engine."""
    return cast(TunableSite, experiment.site)


def _prepare(spec: Tune, experiment: Experiment, worker: int = 0) -> tuple[Tuner, Budget]:
    run, site = experiment.run, _site(experiment)
    space = spec.space or site.default_space()
    if not space:
        raise InputError("--set leaves nothing to tune; name the settings to try with --space")
    for name, dimension in space.items():
        for value in dimension.ends:
            site.gpus_for({name: value})
    run.spec |= spec.changed(space=space).as_file(["space"])
    same = {name: value for name, value in run.spec.items() if name not in _MAY_CHANGE}
    identity = digest(json.dumps([same, run.inputs, site.fingerprint, run.gpu], sort_keys=True))
    trials = journal.Journal(run_folders.root(spec.results) / ".tuning" / identity, space, run.seed)
    budget = Budget(
        trials=spec.trials or (math.inf if spec.time_limit or spec.budget else DEFAULT_TRIALS),
        seconds=spec.time_limit or math.inf,
        gpu_seconds=3600 * site.engine_budget / spec.price[run.gpu] if spec.budget else math.inf,
    )
    goal, tokens = spec.trial_goal, experiment.request_tokens
    target = TuningTarget(
        defaults=site.sized_settings(tokens, {}),
        simulated_settings=site.simulated_settings,
        traffic=Traffic(RequestSource(experiment.workload, site.tokenizer, spec.request_kind), spec.think_time),
        slo_s=spec.slo,
        percentile=spec.percentile,
        estimate_cache_tokens=functools.partial(site.cache_tokens, tokens),
    )
    planner = Planner(space, target if goal.calibrates else None, functools.partial(site.why_cannot_start, tokens))
    per_gpu, say = spec.objective == "cost", experiment.progress.say
    return Tuner(_EngineTrials(experiment), trials, planner, goal, per_gpu, say, worker), budget


def _recommended_settings(tuning: Tuning) -> dict[str, Any]:
    if tuning.problem:
        return {}
    return tuning.winner.engine_settings if tuning.best_settings and tuning.winner else tuning.default_settings
