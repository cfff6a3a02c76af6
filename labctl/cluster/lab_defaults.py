"""Fills in what a spec leaves to the lab, and refuses what the lab cannot run."""

import math
import re
import secrets
from collections.abc import Mapping
from typing import Any

from labctl.cluster import engine_checks
from labctl.cluster.workflow import branches, gpus_of_an_engine
from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.core.notation import option
from labctl.engines.triton import triton_server
from labctl.engines.vllm import vllm_checks, vllm_settings
from labctl.kube.share import MOUNT
from labctl.lab.config import Gpu, Lab
from labctl.metrics import stopping
from labctl.spec import search_space
from labctl.spec.spec import MAX_GPUS, MAX_SECONDS, Spec
from labctl.studies.size.capacity_search import LONGEST_S

# Over this, a workflow's status would outgrow what the API server stores.
MAX_BRANCHES = 500
# The default deadline allows this for queueing and downloads, for each engine's start, and for a point's drain.
_QUEUE_S, _START_S, _POINT_S = 3600, 1800, 300
# For a point whose length cannot be told beforehand.
_UNKNOWN_POINT_S = 1800
_SERVING_S = 3600
# With more trials at once, each learns less from the others.
USUAL_WORKERS = 4


def resolved(spec: Spec, lab: Lab) -> Spec:
    """The spec with the lab's own names and prices, a seed and a deadline; or why the lab cannot run it."""
    if not spec.on_cluster:
        raise InputError("a benchmark on the cluster needs one of the lab's GPUs, or a url with in_cluster")
    whole = spec.as_file()
    if hidden := [name for name, value in spec.public().items() if value != whole[name]]:
        raise InputError(
            f"{option(hidden[0])} may hold a secret, and a workflow is there for all to read; "
            "pass secrets as --api-key-env NAME or --header 'Name: ${NAME}'"
        )
    names = list(dict.fromkeys(_gpu_name(gpu, lab) for gpu in spec.gpu))
    prices = {name: lab.gpus[name].price for name in names if name in lab.gpus and lab.gpus[name].price}
    prices |= {gpus.named(name, names) or name: price for name, price in spec.price.items()}
    seed = secrets.randbits(32) if spec.seed is None and spec.study != "batch" else spec.seed
    update = {
        "gpu": names,
        "price": prices,
        "seed": seed,
        "tool": spec.load_tool,
        "model": list(dict.fromkeys(spec.model)),
    }
    spec = spec.model_copy(update=update)
    if spec.study == "tune":
        spec = _with_workers(spec, lab)
    if len(branches(spec)) > MAX_BRANCHES:
        raise InputError(f"models × GPUs is over the limit of {MAX_BRANCHES}")
    if spec.gpu:
        _check_engines(spec, lab)
    return spec.model_copy(update={"deadline": spec.deadline or default_deadline_s(spec)})


def _with_workers(spec: Spec, lab: Lab) -> Spec:
    """The settings to try, and how many trials run side by side."""
    pools = [lab.gpus.get(name, Gpu()) for name in spec.gpu]
    usual = vllm_settings.usual_space(min(min(pool.per_node, pool.max_count) for pool in pools))
    usual = triton_server.usual_space(on_gpu=True) if spec.engine == "triton" else usual
    spec = spec.model_copy(update={"space": spec.space or search_space.without(usual, spec.set)})
    room = max(pool.max_count for pool in pools) // gpus_of_an_engine(spec)
    return spec.model_copy(update={"parallel": spec.parallel or max(1, min(room, USUAL_WORKERS))})


def _gpu_name(typed: str, lab: Lab) -> str:
    known = list(lab.gpus or gpus.CATALOG)
    if name := gpus.named(typed, known):
        return name
    hint = gpus.hint(typed, known)
    raise InputError(
        f"--gpu {typed} is not {'in this lab' if lab.gpus else 'known'}{hint or '; there are ' + ', '.join(known)}"
    )


def _check_engines(spec: Spec, lab: Lab) -> None:
    for model in filter(None, (*spec.model, spec.adapter)):
        if not (
            spec.copies.get(model, model).startswith(f"{MOUNT}/")
            or re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII)
        ):
            raise InputError(f"{model!r} is neither a folder nor a hub id such as Qwen/Qwen3-8B")
    if spec.engine != "triton":
        _check_values("--set", spec.set, lab)
        for name, dimension in spec.space.items():
            for value in dimension.ends:
                _check_values("--space", {name: value}, lab)
    each = gpus_of_an_engine(spec)
    engine_checks.Checks(spec, lab, engine_checks.fewest_tokens(spec)).accepted()
    for name in spec.gpu:
        gpu = lab.gpus.get(name)
        if gpu and each > gpu.per_node:
            raise InputError(f"each engine needs {each} GPUs on one node, and gpus.{name}.per_node is {gpu.per_node}")
        if each * spec.replicas > (most := min(gpu.max_count if gpu else MAX_GPUS, MAX_GPUS)):
            raise InputError(f"this needs {each * spec.replicas} × {name}, and the lab allows {most} (max_count)")
        if spec.budget and name not in spec.price:
            raise InputError(f"--budget needs the price of {name}: put it in lab.yaml, or pass --price {name}=AMOUNT")


def _check_values(source: str, given: Mapping[str, Any], lab: Lab) -> None:
    settings = vllm_settings.parse(given)
    try:
        vllm_checks.check_values(settings, lab.images.has_usual_vllm)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def default_deadline_s(spec: Spec, trace_s: float = _UNKNOWN_POINT_S) -> int:
    """Enough for one GPU of each kind to take the models in turn."""

    def point_s(rate: float | None, speed: float | None) -> float:
        if spec.runs_until_steady:
            return stopping.time_limit_s(math.inf, spec.given_max_duration)
        return spec.duration or (
            trace_s / speed if speed else (spec.requests or 0) / rate if rate else _UNKNOWN_POINT_S
        )

    branch_s = _START_S + sum(point_s(load.rate, load.speed) + _POINT_S for load in spec.loads)
    if spec.study == "serve":
        return _SERVING_S
    if spec.study == "size":  # It may be confirmed three times.
        branch_s = 4 * (_START_S + _POINT_S) + 2 * (spec.time_limit or LONGEST_S)
    elif spec.study == "tune":
        trials_s = ((spec.trials or search_space.USUAL_TRIALS) + 4) * (_START_S / 3 + (spec.trial_time or LONGEST_S))
        branch_s = 3 * _START_S + (spec.time_limit or trials_s)
    return min(math.ceil(_QUEUE_S + len(spec.model) * branch_s), MAX_SECONDS)
