"""Prepares a study that runs from this machine: an experiment for each variant, all before the first is measured."""

from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.progress import Progress
from labctl.measure.experiment import Experiment, check_engine, read_files, seed_of
from labctl.sites.choice import site_for
from labctl.spec.matrix import LENGTHS
from labctl.spec.variants import Misfit, Variant, check_each, variants_of
from labctl.studies.study_types import LoadStudy


def prepare(spec: LoadStudy, progress: Progress) -> tuple[list[tuple[Variant[LoadStudy], Experiment]], list[Misfit]]:
    """The variants of one workload get the same seed, and so the same requests."""
    variants = variants_of(spec)
    workloads = {each.spec.workload: each.spec for each in variants}
    seeds = {name: seed_of(each) for name, each in workloads.items()}
    files = {name: read_files(each, seeds[name]) for name, each in workloads.items()}

    def experiment_of(variant: Variant[LoadStudy]) -> Experiment:
        workload = variant.spec.workload
        check_engine(variant.spec, files[workload])
        site = site_for(variant.spec, variant.model, progress.say)
        return Experiment(variant.spec, site, files[workload], seeds[workload], progress)

    prepared, misfits = check_each(variants, experiment_of)
    spec.check_together({variant.name: experiment for variant, experiment in prepared}, misfits)
    _check_equal_lengths([experiment for _, experiment in prepared])
    return prepared, misfits


def _check_equal_lengths(experiments: list[Experiment]) -> None:
    """The default lengths are shorter on a CPU, and one engine may use this machine's GPU while another cannot."""
    runs = [each.run for each in experiments if each.run.variant]
    for name in LENGTHS:
        if len({(run.workload, run.spec.get(name)) for run in runs}) > len({run.workload for run in runs}):
            raise InputError(f"these variants have different defaults for {flag(name)}; pass it, to compare them")
