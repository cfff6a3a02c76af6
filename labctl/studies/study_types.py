"""What a study must define, and what studies have in common.

Every command imports the study classes for their options, so their methods import what they need when they are called.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from labctl.cluster.workflow_spec import WorkflowSpec
from labctl.core.errors import InputError
from labctl.spec.base import internal
from labctl.spec.load import PointOptions, WorkloadOptions
from labctl.spec.value_types import MAX_SECONDS
from labctl.spec.variants import combination_count

if TYPE_CHECKING:
    from labctl.cluster.current_step import Step
    from labctl.cluster.submission import WorkflowPlan
    from labctl.cluster.workflow import Branch
    from labctl.core.progress import Progress
    from labctl.core.results import Run
    from labctl.lab.config import Lab
    from labctl.measure.experiment import Experiment
    from labctl.serving.server import Site
    from labctl.spec.variants import Misfit
    from labctl.studies.summary import StudySummary

# The default deadline allows this long for queueing and downloads, for an engine's start, and for a point's drain.
QUEUE_S, ENGINE_START_S, DRAIN_S = 3600, 1800, 300


class Conclusion(NamedTuple):
    """What all the runs of one command come to."""

    # What --json prints.
    document: Any
    # What is printed otherwise, and the run whose files it is about.
    summary: StudySummary | None = None
    run: Run | None = None
    exit_status: int = 0
    # In place of `summary` and `run`, if there is a conclusion for each of several workloads.
    parts: Sequence[Conclusion] = ()


class Study(WorkflowSpec):
    """A study that needs a server. On the cluster it is a workflow, with a branch for each variant."""

    # Whether each run is shown when it ends, or only the conclusion of all.
    shows_each_run: ClassVar[bool] = True

    @abstractmethod
    def time_per_model_s(self, trace_s: float | None) -> float:
        """A generous estimate of one model's time on one GPU. `trace_s` is the length of the trace, if it is known."""

    @abstractmethod
    def run_branch(self, step: Step, branch: Branch, site: Site, progress: Progress) -> Experiment | None:
        """Does one branch's work in its pod, with a spec that is narrowed to it. None if that stores no run."""

    def conclude(self, runs: Sequence[Run], misfits: Sequence[Misfit] = ()) -> Conclusion:
        """`misfits` are the variants that were skipped. `Variant.is_measured_by` finds the run of each other one."""
        skipped = {"skipped": [each._asdict() for each in misfits]} if misfits else {}
        return Conclusion({"runs": runs} | skipped)

    def advice_after_workflow(self, name: str, failed: bool) -> str | None:
        """What the user can do next."""
        return f"`labctl jobs rerun {name}` runs only what failed." if failed else None

    def default_deadline_s(self, trace_s: float | None = None) -> int:
        """Enough for one GPU of each kind to take its variants in turn. Endpoints are measured one at a time."""
        turns = len(self.model) * combination_count(self) * (1 if self.gpu else len(self.sites))
        return min(math.ceil(QUEUE_S + turns * self.time_per_model_s(trace_s)), MAX_SECONDS)

    def for_lab(self, lab: Lab, trace_s: float | None = None) -> Self:
        """The spec with the lab's GPU names and prices, and a deadline. Raises InputError if the lab cannot run it."""
        from labctl.cluster import lab_defaults

        spec = lab_defaults.with_names_and_prices(self, lab).with_cluster_defaults(lab)
        lab_defaults.check_limits(spec, lab)
        return spec.changed(deadline=spec.deadline or spec.default_deadline_s(trace_s))

    def with_cluster_defaults(self, lab: Lab) -> Self:
        """Fills in what all the pods of the workflow must agree on."""
        return self

    def plan_workflow(self, lab: Lab, say: Callable[[str], None], dry_run: bool = False) -> WorkflowPlan:
        """Checks all that can be checked on the user's machine. It needs no cluster."""
        from labctl.cluster import submission

        self.secret_variables()
        trace_s = self.check_files(say)
        spec, uploads = submission.with_files_on_share(self)
        return submission.plan(spec.for_lab(lab, trace_s), uploads, lab, say, dry_run)

    def check_files(self, say: Callable[[str], None]) -> float | None:
        """Reads the user's files and says how they were understood. Returns the length of the trace, if it has one."""
        return None

    def request_tokens(self, site: Site, progress: Progress) -> int:
        """Checks the workload against the model, before a GPU is held. Returns the context that a request needs."""
        return self.fewest_tokens

    def final_step(self, step: Step, progress: Progress) -> None:
        """Runs after all the branches, if `has_final_step` is true."""
        raise NotImplementedError

    def for_rerun(self) -> Self:
        return self

    def branches_to_rerun(self, unfinished: Sequence[Branch]) -> list[Branch]:
        """All the parts of each variant that has an unfinished one."""
        from labctl.cluster.workflow import branches

        keys = {branch.run_key for branch in unfinished}
        return [branch for branch in branches(self) if branch.run_key in keys]


class LoadStudy(Study, WorkloadOptions):
    """A study that sends load and stores a run for each variant."""

    # The command that repeats one of its runs.
    command: ClassVar[str]
    # Whether its points are loads that the user chose. A search's probes are too short to be compared.
    has_chosen_loads: ClassVar[bool] = False

    def check(self) -> None:
        super().check()
        if isinstance(self, PointOptions) and self.load_tool != "builtin":
            from labctl.measure import external_tools

            external_tools.check_options(self)

    @abstractmethod
    def run(self, experiment: Experiment) -> None:
        """Measures what the experiment's run lacks, and writes its plots."""

    @property
    @abstractmethod
    def length_text(self) -> str:
        """How long it will send load, for --dry-run."""

    @abstractmethod
    def figures(self, run: Run, label: str) -> list[str]:
        """The run's main figures, for the Argo UI and the Benchmark resource. Each line begins with `label`."""

    def check_together(self, experiments: dict[str, Experiment], misfits: Sequence[Misfit]) -> None:
        """Raises InputError if the variants do not fit together. `experiments` are by name, and none has started."""

    def summary(self, run: Run) -> StudySummary | None:
        """What the run found, if the table of its points does not say it."""
        return None

    def with_cluster_defaults(self, lab: Lab) -> Self:
        from labctl.measure.experiment import seed_of

        return self.changed(seed=seed_of(self), tool=self.load_tool)

    def check_files(self, say: Callable[[str], None]) -> float | None:
        from labctl.measure.experiment import check_engine, read_files
        from labctl.spec.variants import check_each, variants_of

        files = read_files(self, seed=0)
        check_each(variants_of(self), lambda variant: check_engine(variant.spec, files))
        for note in filter(None, (files.trace_timing, *files.notes)):
            say(note)
        return files.trace.offsets_s[-1] if files.trace and files.trace.offsets_s else None

    def request_tokens(self, site: Site, progress: Progress) -> int:
        return self.experiment_on(site, progress).request_tokens

    def experiment_on(self, site: Site, progress: Progress) -> Experiment:
        """In a pod, where the spec has a seed."""
        from labctl.measure.experiment import Experiment, check_engine, read_files

        seed = self.seed or 0
        check_engine(self, files := read_files(self, seed))
        return Experiment(self, site, files, seed, progress)

    def run_branch(self, step: Step, branch: Branch, site: Site, progress: Progress) -> Experiment | None:
        from labctl.cluster import shared_state

        experiment, pointer = self.experiment_on(site, progress), step.folder / f"{branch.run_key}.run"
        if pointer.exists():  # An earlier attempt at this step was cut off.
            experiment.resume(shared_state.run_at(pointer))
        experiment.run.benchmark = step.benchmark
        with experiment.recording():
            with experiment.catching_errors():
                shared_state.point_to(pointer, experiment.path)
                self.run(experiment)
            experiment.run.gpu_seconds = step.meter.gpu_seconds(branch.run_key)
        return experiment

    def for_rerun(self) -> Self:
        from labctl.measure.experiment import seed_of

        # A server that already runs has seen this seed's prompts.
        return self.changed(seed=seed_of(self.changed(seed=None))) if self.url else self


class SearchStudy(LoadStudy):
    """A study that searches for the capacity under an SLO."""

    time_limit: float | None = internal(None)

    def check(self) -> None:
        super().check()
        if not self.slo:
            example = "ttft=500ms,tpot=50ms" if self.request_kind.streams_text else "e2e=200ms"
            raise InputError(f"{self.name} needs --slo, such as {example}")
        if self.percentile > 99.9:
            raise InputError("with random arrivals a few requests always miss the SLO; give a --percentile up to 99.9")
        if self.load_tool != "builtin":
            raise InputError(f"{self.load_tool} cannot stop a probe once its outcome is clear; pass --tool builtin")
        if self.budget and not self.on_cluster and not self.price:
            raise InputError(f"--budget needs --price {self.site}=AMOUNT")

    @property
    def length_text(self) -> str:
        if self.time_limit:
            return f"at most {self.time_limit:g} s"
        return "until the capacity is precise, or the default time limit is reached"
