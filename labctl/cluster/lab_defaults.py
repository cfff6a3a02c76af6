"""Fills in what a spec leaves to the lab, and refuses what the lab cannot run."""

import re
from typing import TypeVar

from labctl.cluster import engine_checks
from labctl.cluster.workflow import branches
from labctl.cluster.workflow_spec import MatrixSpec
from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.engines import engine_of
from labctl.kube.share import MOUNT
from labctl.lab.config import Lab
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import MAX_GPUS
from labctl.spec.variants import Misfit, variants_of

# Over this, a workflow's status would outgrow what the API server stores.
MAX_BRANCHES = 500

S = TypeVar("S", bound=EngineOptions)


def with_names_and_prices(spec: S, lab: Lab) -> S:
    """The spec with each GPU named as the lab names it, and with the lab's prices where it has none."""
    if not spec.on_cluster:
        raise InputError("a benchmark on the cluster needs one of the lab's GPUs, or a url with in_cluster")
    public = spec.public()
    if hidden := [name for name, value in spec.as_file().items() if value != public[name]]:
        raise InputError(
            f"{flag(hidden[0])} may hold a secret, and everyone in the namespace can read a workflow; "
            "pass secrets as --api-key-env NAME or --header 'Name: ${NAME}'"
        )
    names = list(dict.fromkeys(_gpu_name(gpu, lab) for gpu in spec.gpu))
    prices = {name: lab.gpus[name].price for name in names if name in lab.gpus and lab.gpus[name].price}
    prices |= {gpus.meant_by(name, names) or name: price for name, price in spec.price.items()}
    return spec.changed(gpu=names, price=prices, model=list(dict.fromkeys(spec.model)))


def _gpu_name(typed: str, lab: Lab) -> str:
    known = list(lab.gpus or gpus.CATALOG)
    if name := gpus.meant_by(typed, known):
        return name
    hint = gpus.hint(typed, known)
    raise InputError(
        f"--gpu {typed} is not {'in this lab' if lab.gpus else 'known'}{hint or '; there are ' + ', '.join(known)}"
    )


def check_limits(spec: EngineOptions, lab: Lab) -> None:
    """Raises InputError if the lab cannot run the spec. Of a matrix, one variant that it can run is enough."""
    if len(branches(spec)) > MAX_BRANCHES:
        raise InputError(f"models × GPUs is over the limit of {MAX_BRANCHES}; split it into several commands")
    if not spec.gpu:
        return
    for model in filter(None, (*spec.model, spec.adapter)):
        if not (
            spec.copies.get(model, model).startswith(f"{MOUNT}/")
            or re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII)
        ):
            raise InputError(f"{model!r} is neither a folder nor a hub id such as Qwen/Qwen3-8B")
    if spec.budget and (unpriced := [name for name in spec.gpu if name not in spec.price]):
        name = unpriced[0]
        raise InputError(f"--budget needs the price of {name}: put it in lab.yaml, or pass --price {name}=AMOUNT")
    if not (isinstance(spec, MatrixSpec) and spec.is_matrix):
        _check_engine(spec, lab)
        return
    spec.check_varied_settings(lab)
    if len(refused := refused_variants(spec, lab)) == len(branches(spec)):
        raise InputError("\n".join(dict.fromkeys(each.reason for each in refused)))


def refused_variants(spec: EngineOptions, lab: Lab) -> list[Misfit]:
    """The variants of a matrix that the engine or the lab refuses, whatever the model is."""
    refused = []
    for variant in variants_of(spec) if spec.is_matrix and spec.gpu else ():
        try:
            _check_engine(variant.spec, lab)
        except InputError as error:
            refused.append(variant.misfit(str(error)))
    return refused


def _check_engine(spec: EngineOptions, lab: Lab) -> None:
    engine = engine_of(spec)
    engine.check_given(spec, lab)
    each = engine.most_gpus_per_replica(spec)
    engine_checks.StartChecks(spec, lab, spec.fewest_tokens).accepted()
    for name in spec.gpu:
        gpu = lab.gpus.get(name)
        if gpu and each > gpu.per_node:
            raise InputError(
                f"each engine needs {each} GPUs on one node, but gpus.{name}.per_node is {gpu.per_node} in lab.yaml; "
                "lower the parallel sizes in --set, or choose another --gpu"
            )
        if each * spec.replicas > (most := min(gpu.max_count if gpu else MAX_GPUS, MAX_GPUS)):
            raise InputError(
                f"this needs {each * spec.replicas} × {name}, and the lab allows {most} (max_count); "
                "use fewer replicas, or raise max_count in lab.yaml and run `labctl up`"
            )
