"""`labctl estimate`, and the same arithmetic as a check before a GPU is paid for."""

from collections.abc import Callable, Mapping
from typing import Any

from labctl.cluster import engine_checks
from labctl.core import gpus
from labctl.core.errors import InputError, LabError
from labctl.core.results import Estimate, Estimated
from labctl.engines.vllm import vllm_checks
from labctl.lab.config import Lab
from labctl.models import hub, lora
from labctl.models.architecture import Shape, shape_of
from labctl.models.roofline import Deployment
from labctl.spec.spec import Spec
from labctl.workload.conversations import GPU_LENGTHS


def estimate(spec: Spec, model: str, catalog: Mapping[str, gpus.Card]) -> Estimate:
    cards = dict(_card(name, catalog) for name in spec.gpu or catalog)
    settings, shape = engine_checks.given_settings(spec), _shape(model, _config(model))
    vllm_checks.check_names(settings)
    inputs, outputs = spec.input_tokens or GPU_LENGTHS[0], spec.output_tokens or GPU_LENGTHS[1]
    if shape.context_tokens and inputs + outputs > shape.context_tokens:
        raise InputError(f"{inputs + outputs:,} tokens are more than the {shape.context_tokens:,} that {model} holds")
    options = []
    for name, card in cards.items():
        deployment = Deployment(shape, card, settings)
        reason = deployment.obstacle(inputs + outputs)
        for concurrency in spec.concurrency or [1]:
            option = Estimated(gpu=name, fits=not reason, reason=reason, concurrency=concurrency)
            if not reason:
                option.max_concurrency = deployment.max_concurrency(inputs + outputs)
                option.cache_gib = deployment.room_bytes / 2**30
                if latencies_s := deployment.latencies_s(inputs, outputs, concurrency):
                    option.ttft_ms, option.tpot_ms = (1000 * each for each in latencies_s)
            options.append(option)
    return Estimate(
        model=model,
        input_tokens=inputs,
        output_tokens=outputs,
        settings=settings,
        parameters=shape.parameters,
        weights_gib=deployment.weight_bytes / 2**30,
        request_cache_mib=deployment.cache_bytes(inputs + outputs) / 2**20,
        options=options,
    )


def misfits(spec: Spec, lab: Lab, say: Callable[[str], None], dry_run: bool = False) -> dict[tuple[int, str], str]:
    """Why a model, by its place in the spec, surely cannot be served on a GPU.

    Raises InputError if the engine refuses the settings for one of the models, whatever the GPU.
    A dry run asks the hub for a config only if the settings cannot be checked without it.
    """
    found: dict[tuple[int, str], str] = {}
    named = {*engine_checks.given_settings(spec), *spec.space}
    for number, model in enumerate(spec.model):
        if dry_run and not (named & {"max_model_len", "tensor_parallel_size"} or hub.local_config(model)):
            continue
        config = None
        try:
            _shape(model, config := _config(model))
        except LabError as error:
            if not dry_run or (config is None and "max_model_len" in named):
                say(f"Going on without knowing whether {model} fits: {error}")
        checks = engine_checks.Checks(spec, lab, engine_checks.fewest_tokens(spec), config)
        found |= {(number, gpu): reason for gpu, reason in checks.misfits(model).items()}
    return found


def _config(model: str) -> dict[str, Any]:
    """Of an adapter, that of its base."""
    try:
        return hub.config_of(model)
    except InputError as error:
        try:
            return hub.config_of(lora.base_of(hub.find(model)))
        except LabError:
            raise error from None


def _shape(model: str, config: Mapping[str, Any]) -> Shape:
    try:
        return shape_of(config)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None
    except (AttributeError, TypeError) as error:
        raise InputError(f"{model}: its config.json is not a language model's ({error})") from None


def _card(typed: str, catalog: Mapping[str, gpus.Card]) -> tuple[str, gpus.Card]:
    if typed == "local":
        from labctl.system import hardware

        product, memory_mib = hardware.main_device()
        return typed, catalog.get(gpus.of_product(product), gpus.Card(memory_mib))._replace(memory_mib=memory_mib)
    if not (name := gpus.named(typed, catalog)):
        hint = gpus.hint(typed, catalog) or f"; there are {', '.join(catalog)}"
        raise InputError(f"--gpu {typed} is not in the catalog, to which `catalog` in lab.yaml adds{hint}")
    return name, catalog[name]
