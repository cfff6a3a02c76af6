"""The arithmetic of `labctl estimate`."""

from collections.abc import Mapping
from statistics import median

from labctl.core import gpus
from labctl.core.engine_model import EngineModel
from labctl.core.errors import InputError
from labctl.core.results import GpuEstimate, ModelEstimate
from labctl.engines.vllm import vllm_checks, vllm_settings
from labctl.models.model_config import read_config, shape_of_model
from labctl.models.roofline import RooflineModel
from labctl.simulate.requests import Request
from labctl.simulate.simulation import simulate
from labctl.spec.load import GPU_LENGTHS
from labctl.studies.estimate import Estimate

# Each simulated client sends this many requests.
_ROUNDS = 5


def estimate(spec: Estimate, model: str, catalog: Mapping[str, gpus.GpuSpecs]) -> ModelEstimate:
    cards = dict(_find_gpu(name, catalog) for name in spec.gpu or catalog)
    settings, shape = vllm_settings.parse(spec.set), shape_of_model(model, read_config(model))
    vllm_checks.check_names(settings)
    inputs, outputs = spec.input_tokens or GPU_LENGTHS[0], spec.output_tokens or GPU_LENGTHS[1]
    if shape.context_tokens and inputs + outputs > shape.context_tokens:
        raise InputError(
            f"a request has {inputs + outputs:,} tokens, but the context of {model} is {shape.context_tokens:,}; "
            "lower --input-tokens or --output-tokens"
        )
    options = []
    for name, card in cards.items():
        roofline = RooflineModel(shape, card, settings)
        reason = roofline.why_it_cannot_serve(inputs + outputs)
        for concurrency in spec.concurrency or [1]:
            option = GpuEstimate(gpu=name, fits=not reason, reason=reason, concurrency=concurrency)
            if not reason:
                option.max_concurrency = roofline.max_concurrency(inputs + outputs)
                option.cache_gib = roofline.free_cache_bytes / 2**30
                if engine := roofline.engine_model(inputs + outputs):
                    option.ttft_ms, option.tpot_ms = _latencies_ms(engine, Request(inputs, outputs), concurrency)
            options.append(option)
    return ModelEstimate(
        model=model,
        input_tokens=inputs,
        output_tokens=outputs,
        settings=settings,
        parameters=shape.parameters,
        weights_gib=roofline.weight_bytes / 2**30,
        request_cache_mib=roofline.cache_bytes(inputs + outputs) / 2**20,
        options=options,
    )


def _latencies_ms(engine: EngineModel, request: Request, concurrency: int) -> tuple[float, float | None]:
    """The median TTFT and TPOT of a simulated closed loop."""
    arrivals = [(None, [request])] * (_ROUNDS * concurrency)
    jobs = simulate(engine, arrivals, concurrency=concurrency).jobs
    ttft_ms = 1000 * median(job.first_s - job.start_s for job in jobs)
    if request.output_tokens == 1:
        return ttft_ms, None
    return ttft_ms, 1000 * median(job.last_s - job.first_s for job in jobs) / (request.output_tokens - 1)


def _find_gpu(given: str, catalog: Mapping[str, gpus.GpuSpecs]) -> tuple[str, gpus.GpuSpecs]:
    if given == "local":
        from labctl.system import hardware

        product, memory_mib = hardware.main_device()
        return given, catalog.get(gpus.of_product(product), gpus.GpuSpecs(memory_mib))._replace(memory_mib=memory_mib)
    if not (name := gpus.named(given, catalog)):
        hint = gpus.hint(given, catalog) or f"; the catalog has {', '.join(catalog)}"
        raise InputError(f"--gpu {given} is not in the catalog (add it under `catalog` in lab.yaml){hint}")
    return name, catalog[name]
