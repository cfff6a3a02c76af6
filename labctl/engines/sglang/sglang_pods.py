"""SGLang's Deployment and its router: for the lab's own release, and for the user's."""

from labctl.core.notation import model_slug
from labctl.engines.engine import ManagedEngine, Settings
from labctl.engines.release import POD_PORT, STORED_BY_LABCTL, Release, escaped, pod_resources
from labctl.engines.sglang import sglang_settings
from labctl.engines.sglang.sglang_server import QUIET_HEALTH_CHECK
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.models import lora
from labctl.spec.target import EngineOptions
from labctl.system import templates


def install(release: Release) -> None:
    lab, folders = release.cluster.lab, release.folders
    release.create(
        release.engine.manifest,
        command=_command(lab, release.spec, folders, release.settings, folders.base),
        environment=QUIET_HEALTH_CHECK | {"HF_HUB_OFFLINE": "1"},
        replicas=release.spec.replicas,
        in_lab=True,
    )


def manifests_for_user(
    engine: ManagedEngine, lab: Lab, spec: EngineOptions, folders: lora.ModelFolders, settings: Settings, replicas: int
) -> str:
    """Manifests that do not depend on the lab. `spec` names one model and one GPU."""
    settings = {name: value for name, value in settings.items() if name not in STORED_BY_LABCTL}
    resources = pod_resources(engine, spec, folders, settings)
    model = folders.base
    if folders.revision:
        model, settings = folders.base_name, settings | {"revision": folders.revision}
    # The name of a Service must begin with a letter.
    name = f"llm-{model_slug(spec.model[0])}".rstrip("-")
    objects = render(
        lab,
        engine.manifest,
        engine={"release": name, "resources": resources, "port": POD_PORT, "ready_path": engine.ready_path},
        placement=lab.placement(spec.site),
        command=_command(lab, spec, folders, settings, model),
        environment=QUIET_HEALTH_CHECK,
        replicas=replicas,
        in_lab=False,
    )
    comments = [
        "# For `kubectl apply -f`: SGLang as it was measured. A gated model also needs HF_TOKEN in its environment.",
        "# --context-length is that of the longest request measured; raise it if yours are longer.",
    ]
    if not folders.revision or folders.tokenizer != folders.base:
        comments.append("# Paths under /work are on the lab's share: mount those folders there.")
    return "\n".join([*comments, "---\n".join(map(templates.dump, objects))])


def _command(lab: Lab, spec: EngineOptions, folders: lora.ModelFolders, settings: Settings, model: str) -> list[str]:
    card = lab.cards.get(spec.site)
    arguments = sglang_settings.arguments(spec, folders, settings, card.memory_mib if card else None)
    words = ["sglang", "serve", f"--model-path={model}", *arguments, "--host=0.0.0.0", f"--port={POD_PORT}"]
    return [escaped(word) for word in words]
