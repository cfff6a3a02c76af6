"""Estimates from a model's config and the catalog of GPUs."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from labctl.core import gpus
from labctl.core.errors import InputError, LabError
from labctl.core.results import GpuEstimate, ModelEstimate
from labctl.models.memory import GIB, SCHEDULER_DEFAULTS
from labctl.models.model_config import read_config, shape_of_model
from labctl.models.roofline import RooflineModel
from labctl.studies.estimate import Estimate, prices
from labctl.studies.estimate.deployment import Deployment, engine_settings
from labctl.studies.estimate.prediction import Predictor, at_load
from labctl.studies.estimate.simulated_workload import simulated_workload
from labctl.workload.tokenizer import Tokenizer

# The catalog's own error is far larger than the noise of so few simulated requests.
_REQUESTS = 800


def estimate(
    spec: Estimate,
    model: str,
    catalog: Mapping[str, gpus.GpuSpecs],
    lab_prices: Mapping[str, float] | None = None,
) -> ModelEstimate:
    cards = dict(_find_gpu(name, catalog) for name in spec.gpu or catalog)
    prices.check_names(spec.price, cards)
    settings, shape = engine_settings(spec), shape_of_model(model, read_config(model))
    workload = simulated_workload(spec, _tokenizer(spec, model))
    workload.check_context(shape.context_tokens)
    workload.check_context(settings.get("max_model_len"))
    simulator, tokens, longest = workload.simulator(_REQUESTS), workload.request_tokens, workload.longest_tokens
    options = []
    for name, card in cards.items():
        roofline = RooflineModel(shape, card, _with_room_for_streams(settings, spec))
        reason = roofline.why_it_cannot_serve(longest)
        option = GpuEstimate(gpu=name, fits=not reason, reason=reason)
        if option.fits:
            option.max_concurrency, option.cache_gib = roofline.max_concurrency(tokens), roofline.free_cache_bytes / GIB
        if not (engine := roofline.engine_model(tokens) if option.fits else None):
            option.reason = (
                reason or "its speed is not known; add bandwidth_gb_s and tflops under `catalog` in lab.yaml"
            )
            options += [at_load(option, load) for load in workload.loads]
            continue
        count = roofline.gpus * (engines := roofline.count("data_parallel_size"))
        price = prices.price_of(name, spec.price, count) or prices.price_of(name, lab_prices or {}, count)
        deployment = Deployment(engine, count, engines, price, catalog_error=roofline.step_error)
        options += Predictor(deployment, simulator).options(option, workload.loads, spec.replicas)
    return replace(
        workload.estimate_of(model, settings, options),
        parameters=shape.parameters,
        weights_gib=roofline.weight_bytes / GIB,
        request_cache_mib=roofline.cache_bytes(tokens) / 2**20,
    )


def _with_room_for_streams(settings: Mapping[str, Any], spec: Estimate) -> dict[str, Any]:
    """`bench` starts an engine that runs all of a --concurrency at once, unless --set limits it."""
    streams = math.ceil(max(spec.concurrency, default=0) / (spec.replicas or 1))
    limits = {name: max(streams, SCHEDULER_DEFAULTS[name]) for name in ("max_num_seqs", "max_num_batched_tokens")}
    return limits | dict(settings)


def _tokenizer(spec: Estimate, model: str) -> Tokenizer | None:
    """Only the user's prompts need one. A config.json alone has none, and their tokens are then guessed."""
    if spec.tokenizer and spec.prompts:
        return Tokenizer.named(spec.tokenizer)
    try:
        return Tokenizer.named(model) if spec.prompts else None
    except LabError:
        return None


def _find_gpu(given: str, catalog: Mapping[str, gpus.GpuSpecs]) -> tuple[str, gpus.GpuSpecs]:
    if given == "local":
        from labctl.system import hardware

        product, memory_mib = hardware.main_device()
        return given, catalog.get(gpus.of_product(product), gpus.GpuSpecs(memory_mib))._replace(memory_mib=memory_mib)
    if not (name := gpus.named(given, catalog)):
        hint = gpus.hint(given, catalog) or f"; the catalog has {', '.join(catalog)}"
        raise InputError(f"--gpu {given} is not in the catalog (add it under `catalog` in lab.yaml){hint}")
    return name, catalog[name]
