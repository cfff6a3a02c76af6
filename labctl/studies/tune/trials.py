"""`labctl tune`: an engine's best settings, on a site that can start it."""

import contextlib
import dataclasses
import functools
import json
import math
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

from labctl.core.errors import InputError
from labctl.core.results import Capacity, Tuning
from labctl.files.atomic import digest, write
from labctl.measure.experiment import Study, Work
from labctl.serving.server import TunableSite
from labctl.spec import search_space
from labctl.store import run_folders
from labctl.studies.findings import spelt
from labctl.studies.size import probes
from labctl.studies.tune import journal
from labctl.studies.tune.tuner import Budget, Tuner, goal_of
from labctl.system import processes

# Under a time limit, a trial takes no more than this share of it.
_TRIAL_SHARE = 1 / 16
_REASONS_SHOWN = 3
# What may differ when a search is resumed.
_FREE = ("seed", "trials", "time_limit", "budget", "deadline", "parallel", "price", "tag", "prompts", "trace")


def _site(work: Work) -> TunableSite:
    """A spec of this study names no endpoint."""
    return cast(TunableSite, work.plan.site)


class _Bench:
    def __init__(self, work: Work) -> None:
        self._work, self._spec = work, work.plan.spec

    @property
    def now_s(self) -> float:
        return time.monotonic()

    def gpus(self, settings: Mapping[str, Any]) -> int:
        return _site(self._work).gpus_for(settings)

    def capacity(self, settings: Mapping[str, Any], to_beat: float | None, final: bool) -> Capacity:
        """Only the latest engine's log is kept, and no trial's records: a long search takes no more disk."""
        spec, work = self._spec, self._work
        limit_s = spec.trial_time or (spec.time_limit and spec.time_limit * _TRIAL_SHARE)
        goal = goal_of(spec.slo, spec.percentile, limit_s, to_beat, final)
        shutil.rmtree(work.folder.path / "logs", ignore_errors=True)
        with work.measuring(settings) as measurer:
            # All trials meet the same arrivals, which makes them easier to compare. A winner must win on others too.
            measurer.workload = dataclasses.replace(measurer.workload, seed=measurer.workload.seed + 10**6 * final)
            found = probes.capacity_of(measurer, goal)
        found.engine_settings = measurer.driver.server.settings
        return found


def _tuner(work: Work) -> tuple[Tuner, Budget]:
    spec, run, site = work.plan.spec, work.folder.run, _site(work)
    space = spec.space or search_space.without(site.usual_space(), spec.set)
    if not space:
        raise InputError("--set leaves nothing to tune; name the settings to try with --space")
    for name, dimension in space.items():
        for value in dimension.ends:
            site.gpus_for({name: value})
    run.spec["space"] = {name: each.model_dump(exclude_defaults=True) for name, each in space.items()}
    same = {name: value for name, value in run.spec.items() if name not in _FREE}
    identity = digest(json.dumps([same, run.inputs, site.fingerprint, run.gpu], sort_keys=True))
    trials = journal.Journal(run_folders.root(spec.results) / ".tuning" / identity, space, run.seed)
    budget = Budget(
        trials=spec.trials or (math.inf if spec.time_limit or spec.budget else search_space.USUAL_TRIALS),
        seconds=spec.time_limit or math.inf,
        gpu_seconds=3600 * site.spendable / spec.price[run.gpu] if spec.budget else math.inf,
        workers=spec.parallel or 1,
    )
    obstacle = functools.partial(site.obstacle, work.plan.request_tokens)
    return Tuner(_Bench(work), trials, spec.objective == "cost", work.progress.say, obstacle), budget


def assist(work: Work, is_over: Callable[[], bool]) -> None:
    """Runs trials beside the worker that has the run."""
    if not is_over():
        tuner, budget = _tuner(work)
        with contextlib.suppress(FileNotFoundError):  # The search has ended, and its journal is gone.
            tuner.search(lambda done, running: not is_over() and budget.allows(done, running))


def _measure(work: Work) -> None:
    run = work.folder.run
    tuner, budget = _tuner(work)
    if done := tuner.journal.trials():
        work.progress.say(f"Going on after {len(done)} trial(s)")
    try:
        tuner.search(budget.allows)
        while tuner.journal.running():
            processes.pause(1)
            tuner.search(budget.allows)  # A worker that is lost leaves its trial to this one.
    finally:
        if trials := tuner.journal.trials():
            defaults = next((each.capacity for each in trials if not each.settings), None)
            run.tuning = Tuning(trials=trials, default_settings=defaults.engine_settings if defaults else {})
        for reason, settings in list(tuner.dropped.items())[:_REASONS_SHOWN]:
            run.notes.append(f"Impossible settings were not tried, such as {' '.join(spelt(settings))}: {reason}.")
    assert run.tuning
    run.tuning.importance = tuner.journal.importance()
    work.folder.save()
    tuner.rematch(run.tuning)
    run.engine_settings = _chosen(run.tuning)
    work.folder.save()
    # Only a search that was cut off is resumed: a later one may meet another engine or machine.
    shutil.copyfile(tuner.journal.folder / journal.FILE, work.folder.path / journal.FILE)
    shutil.rmtree(tuner.journal.folder, ignore_errors=True)


def _chosen(found: Tuning) -> dict[str, Any]:
    if found.problem:
        return {}
    return found.winner.engine_settings if found.best_settings and found.winner else found.default_settings


def _write_up(work: Work) -> None:
    from labctl.store import run_plots, search_plots

    run, folder = work.folder.run, work.folder.path
    run_plots.save(search_plots.tuning(run), folder / "plots" / "tuning.png")
    if run.tuning and not (run.error or run.problems) and _chosen(run.tuning):
        write(folder / "best.json", json.dumps(run.spec["set"] | run.tuning.best_settings, indent=2) + "\n")
        if values := _site(work).helm_values(run.engine_settings):
            write(folder / "values.yaml", values)


STUDY = Study(_measure, _write_up)
