"""Runs a study from this machine, on its own engine or on an endpoint."""

import importlib
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from labctl.core.errors import InputError
from labctl.core.progress import Progress
from labctl.measure import experiment, external_tools
from labctl.serving.server import Site
from labctl.sites.url import UrlSite
from labctl.spec.spec import Spec
from labctl.workload import inputs

if TYPE_CHECKING:
    from labctl.models import hub


def study_of(spec: Spec) -> experiment.Study:
    """Imported only when asked for: a benchmark must not wait for Optuna to load."""
    module = importlib.import_module(f"labctl.studies.{'bench' if spec.study == 'confirm' else spec.study}")
    study: experiment.Study = module.STUDY
    return study


def engine_of(spec: Spec, adapter: "hub.Source | None") -> str:
    """The engine that serves a model on this machine. Only Triton loads an adapter in PEFT's format."""
    from labctl.models import lora

    needs_peft = bool(adapter and lora.CONFIG in adapter.files)
    if needs_peft and spec.engine == "llamacpp":
        raise InputError("llama.cpp takes only a GGUF adapter; pass --engine triton")
    engine = spec.engine or ("triton" if needs_peft else "llamacpp")
    if engine == "triton":
        external_tools.check(spec.model_copy(update={"engine": "triton"}), inputs.Files())
    return engine


def site_of(spec: Spec, model: str, progress: Progress) -> Site:
    if spec.url:
        return UrlSite(spec, model)
    from labctl.engines.llamacpp import gguf_weights
    from labctl.models import lora

    found = lora.resolve(model, spec.adapter, gguf_weights.source_of)
    if engine_of(spec, found.adapter) == "triton":
        from labctl.sites.local_triton import TritonSite

        return TritonSite(spec, model, found, progress.say)
    from labctl.sites.local_llamacpp import LlamaCppSite

    return LlamaCppSite(spec, model, found, progress.say)


def outcomes(spec: Spec, progress: Progress) -> Iterator[experiment.Outcome]:
    """Every model is checked before the first is measured. One that then fails does not stop the rest."""
    seed = secrets.randbits(32) if spec.seed is None else spec.seed
    files = inputs.read_files(spec, seed)
    external_tools.check(spec, files)
    plans = [experiment.plan(spec, site_of(spec, model, progress), files, seed, progress) for model in spec.model]
    for each in plans:
        yield (outcome := experiment.carry_out(study_of(spec), each, experiment.new_run(each), progress))
        if outcome.run.status == "interrupted":
            return
