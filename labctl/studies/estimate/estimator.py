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
    cards = dict(_card(name, catalog) for name in spec.gpu or catalog)
    settings, shape = vllm_settings.parse(spec.set), shape_of_model(model, read_config(model))
    vllm_checks.check_names(settings)
    inputs, outputs = spec.input_tokens or GPU_LENGTHS[0], spec.output_tokens or GPU_LENGTHS[1]
    if shape.context_tokens and inputs + outputs > shape.context_tokens:
        raise InputError(f"{inputs + outputs:,} tokens are more than the {shape.context_tokens:,} that {model} holds")
    options = []
    for name, card in cards.items():
        deployment = RooflineModel(shape, card, settings)
        reason = deployment.why_it_cannot_serve(inputs + outputs)
        for concurrency in spec.concurrency or [1]:
            option = GpuEstimate(gpu=name, fits=not reason, reason=reason, concurrency=concurrency)
            if not reason:
                option.max_concurrency = deployment.max_concurrency(inputs + outputs)
                option.cache_gib = deployment.free_cache_bytes / 2**30
                if latencies_s := deployment.latencies_s(inputs, outputs, concurrency):
                    option.ttft_ms, option.tpot_ms = (1000 * each for each in latencies_s)
            options.append(option)
    return ModelEstimate(
        model=model,
        input_tokens=inputs,
        output_tokens=outputs,
        settings=settings,
        parameters=shape.parameters,
        weights_gib=deployment.weight_bytes / 2**30,
        request_cache_mib=deployment.cache_bytes(inputs + outputs) / 2**20,
        options=options,
    )


def _card(typed: str, catalog: Mapping[str, gpus.GpuSpecs]) -> tuple[str, gpus.GpuSpecs]:
    if typed == "local":
        from labctl.system import hardware

        product, memory_mib = hardware.main_device()
        return typed, catalog.get(gpus.of_product(product), gpus.GpuSpecs(memory_mib))._replace(memory_mib=memory_mib)
    if not (name := gpus.named(typed, catalog)):
        hint = gpus.hint(typed, catalog) or f"; there are {', '.join(catalog)}"
        raise InputError(f"--gpu {typed} is not in the catalog, to which `catalog` in lab.yaml adds{hint}")
    return name, catalog[name]
