"""The arithmetic of `labctl estimate`."""

from collections.abc import Mapping

from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.core.results import GpuEstimate, ModelEstimate
from labctl.engines.vllm import vllm_checks, vllm_settings
from labctl.models.model_config import read_config, shape_of_model
from labctl.models.roofline import RooflineModel
from labctl.spec.load import GPU_LENGTHS
from labctl.studies.estimate import Estimate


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
                if latencies_s := roofline.latencies_s(inputs, outputs, concurrency):
                    option.ttft_ms, option.tpot_ms = (1000 * each for each in latencies_s)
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


def _find_gpu(given: str, catalog: Mapping[str, gpus.GpuSpecs]) -> tuple[str, gpus.GpuSpecs]:
    if given == "local":
        from labctl.system import hardware

        product, memory_mib = hardware.main_device()
        return given, catalog.get(gpus.of_product(product), gpus.GpuSpecs(memory_mib))._replace(memory_mib=memory_mib)
    if not (name := gpus.named(given, catalog)):
        hint = gpus.hint(given, catalog) or f"; the catalog has {', '.join(catalog)}"
        raise InputError(f"--gpu {given} is not in the catalog (add it under `catalog` in lab.yaml){hint}")
    return name, catalog[name]
