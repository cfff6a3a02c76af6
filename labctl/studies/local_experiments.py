"""Prepares a study that runs from this machine: an experiment for each variant, all before the first is measured."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from labctl.core.errors import LabError
from labctl.core.progress import Progress
from labctl.measure.experiment import Experiment, read_files, seed_of
from labctl.sites.choice import site_for
from labctl.spec.variants import Misfit, Variant, variants_of
from labctl.studies.study_types import LoadStudy

T = TypeVar("T")


def prepare(spec: LoadStudy, progress: Progress) -> tuple[list[tuple[Variant[LoadStudy], Experiment]], list[Misfit]]:
    """The variants of one workload get the same seed, and so the same requests."""
    variants = variants_of(spec)
    workloads = {each.spec.workload: each.spec for each in variants}
    seeds = {name: seed_of(each) for name, each in workloads.items()}
    files = {name: read_files(each, seeds[name]) for name, each in workloads.items()}

    def experiment_of(variant: Variant[LoadStudy]) -> Experiment:
        site, workload = site_for(variant.spec, variant.model, progress.say), variant.spec.workload
        return Experiment(variant.spec, site, files[workload], seeds[workload], progress)

    prepared, misfits = check_each(variants, experiment_of)
    spec.check_together({variant.name: experiment for variant, experiment in prepared}, misfits)
    return prepared, misfits


def check_each(
    variants: Sequence[Variant[LoadStudy]], check: Callable[[Variant[LoadStudy]], T]
) -> tuple[list[tuple[Variant[LoadStudy], T]], list[Misfit]]:
    """The variants that pass, each with the result of `check`, and those that do not.

    If no variant of a model passes, the command itself is wrong, and the first error is raised.
    """
    passed, misfits = [], []
    for model in dict.fromkeys(each.model for each in variants):
        own, errors = [each for each in variants if each.model == model], []
        for variant in own:
            try:
                passed.append((variant, check(variant)))
            except LabError as error:
                errors.append(error)
                misfits.append(variant.misfit(str(error)))
        if len(errors) == len(own):
            raise errors[0]
    return passed, misfits
