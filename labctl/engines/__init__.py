"""The table of inference engines. Other code asks an engine what it can do, and never tests its name.

`labctl --help` imports this table, so an engine's class imports heavy modules only inside its methods.
"""

from typing import TYPE_CHECKING

from labctl.core.errors import InputError
from labctl.engines.engine import Engine, ManagedEngine
from labctl.engines.llamacpp.llamacpp_engine import LlamaCpp
from labctl.engines.recognised import Nim, Tgi
from labctl.engines.sglang.sglang_engine import Sglang
from labctl.engines.triton.triton_engine import Triton
from labctl.engines.vllm.vllm_engine import Vllm

if TYPE_CHECKING:
    from labctl.spec.target import EngineOptions

# The order is that of preference: the default engine of a site is the first one that runs there.
ENGINES: dict[str, Engine] = {
    "llamacpp": LlamaCpp(),
    "vllm": Vllm(),
    "sglang": Sglang(),
    "triton": Triton(),
    "nim": Nim(),
    "tgi": Tgi(),
}


def managed_engines() -> dict[str, ManagedEngine]:
    """The engines that labctl can start, which are the ones that --engine offers."""
    return {name: engine for name, engine in ENGINES.items() if isinstance(engine, ManagedEngine)}


def engines_for(on_cluster: bool) -> list[ManagedEngine]:
    """The engines that run on the cluster, or on this machine. The default comes first."""
    return [each for each in managed_engines().values() if (each.runs_on_cluster if on_cluster else each.runs_locally)]


def engine_of(spec: "EngineOptions") -> ManagedEngine:
    """The engine that --engine names, or the default one. Raises InputError if it cannot run as the spec asks."""
    available = engines_for(spec.on_cluster)
    engine = next((each for each in available if spec.engine in (None, each.name)), None)
    if engine is None:
        names = " or ".join(each.name for each in available)
        raise InputError(
            f"labctl starts only {names} on --gpu {spec.site}; start {spec.engine} yourself and pass --url"
        )
    if not (spec.request_kind.streams_text or engine.serves_pooling):
        names = " or ".join(each.name for each in available if each.serves_pooling)
        raise InputError(f"labctl cannot start {engine.title} for --endpoint {spec.endpoint}; pass --engine {names}")
    if spec.replicas > 1 and not engine.has_router:
        raise InputError(f"{engine.title} runs as one replica only, because labctl has no router for it")
    return engine


def engine_of_metrics(page: str) -> Engine | None:
    """The engine that wrote this Prometheus page."""
    return next((engine for engine in ENGINES.values() if engine.wrote_metrics(page)), None)


def read_metrics(page: str) -> dict[str, float]:
    """The readings on the Prometheus page of any engine, under labctl's names."""
    engine = engine_of_metrics(page)
    return engine.read_metrics(page) if engine else {}
