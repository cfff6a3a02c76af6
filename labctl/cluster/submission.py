"""Starts a study on the cluster from the user's machine: uploads its files, and creates its workflow."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from labctl.checkpoints.selectors import INFO
from labctl.cluster import engine_checks, lab_defaults, shared_state, workflow
from labctl.cluster.workflow import Branch
from labctl.cluster.workflow_spec import WorkflowSpec
from labctl.core.errors import InputError, LabError
from labctl.engines import engine_of
from labctl.files.atomic import checksum, digest
from labctl.kube.client import Object, name_of, owned_by
from labctl.kube.share import INTERNAL_FOLDER
from labctl.lab import runtime
from labctl.lab.cluster import Cluster
from labctl.lab.config import Lab
from labctl.models import hub, lora
from labctl.models.model_config import checked_shape, read_config
from labctl.spec.variants import Misfit, Variant, check_each, variants_of

# Files that are needed only to resume a training. They are often twice the size of the weights.
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state).*\.(pt|pth|bin)")

S = TypeVar("S", bound=WorkflowSpec)
# For each folder on the share, the local files that go into it.
Uploads = dict[PurePosixPath, dict[str, Path]]


@dataclass(frozen=True)
class WorkflowPlan:
    # With the lab's defaults, and with paths on the share.
    spec: WorkflowSpec
    branches: Collection[Branch]
    uploads: Uploads = field(default_factory=dict)
    misfits: Sequence[Misfit] = ()


def with_files_on_share(spec: S) -> tuple[S, Uploads]:
    """The spec with its local files and folders replaced by their places on the share, and what to upload there."""
    uploads: Uploads = {}

    def place_of(path: Path) -> PurePosixPath:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_file():
            folder = INTERNAL_FOLDER / "inputs" / digest(path.name, str(checksum(path)))
            uploads[folder] = {path.name: path}
            return folder / path.name
        files = {
            f"{path.name}/{file.name}": file
            for file in sorted(path.glob("[!.]*"))
            if file.is_file() and not _TRAINING_STATE.fullmatch(file.name) and file.name != INFO
        }
        stamps = (f"{name} {file.stat().st_size} {file.stat().st_mtime_ns}" for name, file in files.items())
        uploads[folder := INTERNAL_FOLDER / "inputs" / digest(*stamps)] = files
        return folder / path.name

    models = [name for name in (*(spec.model if spec.gpu else ()), spec.adapter) if name]
    sources = [hub.find(str(folder)) for name in models if (folder := Path(name).expanduser()).is_dir()]
    bases = [lora.base_of(each) for each in sources if lora.is_adapter(each) and not spec.adapter]
    names = filter(None, (*models, spec.tokenizer, *bases))
    copies = {name: str(place_of(path.resolve())) for name in names if (path := Path(name).expanduser()).is_dir()}
    # These are uploaded separately, so that annotating a checkpoint does not copy its weights again.
    annotations = {f"{name}/{INFO}": Path(name, INFO).expanduser() for name in copies}
    copies |= {name: str(place_of(path)) for name, path in annotations.items() if path.is_file()}
    paths = {name: Path(place_of(path)) for name, path in spec.input_files.items()}
    return spec.changed(copies=copies, **paths), uploads


def plan(spec: WorkflowSpec, uploads: Uploads, lab: Lab, say: Callable[[str], None], dry_run: bool) -> WorkflowPlan:
    """Leaves out the branches whose settings are refused, or whose model does not fit their GPU."""
    misfits = lab_defaults.refused_variants(spec, lab)
    variants = [each for each in variants_of(spec) if not any(map(each.is_measured_by, misfits))]
    for model in spec.model if spec.gpu else ():
        misfits += _misfits(model, [each for each in variants if each.model == model], lab, say, dry_run)
    fitting = {
        (each.model, each.spec.site, each.combination)
        for each in variants
        if not any(map(each.is_measured_by, misfits))
    }
    branches = [
        each for each in workflow.branches(spec) if (spec.model[each.model], each.gpu, each.combination) in fitting
    ]
    if not branches:
        advice = "Try --set tensor_parallel_size or quantization; `labctl estimate` shows what fits."
        raise InputError("\n".join([*map(str, misfits), advice]))
    for misfit in misfits:
        say(f"Skipping {misfit}")
    return WorkflowPlan(spec, branches, uploads, misfits)


def _misfits(
    model: str, variants: Sequence[Variant[S]], lab: Lab, say: Callable[[str], None], dry_run: bool
) -> list[Misfit]:
    """Raises InputError if the engine refuses the settings of all these variants of the model.

    A dry run asks the hub for the config only if the settings cannot be checked without it.
    """
    specs = [each.spec for each in variants]
    settings = {name for spec in specs for name in (*engine_of(spec).parse_settings(spec.set), *spec.space)}
    if dry_run and not (settings & {"max_model_len", "tensor_parallel_size"} or hub.local_config(model)):
        return []
    config = stored_bytes = None
    try:
        config = read_config(model)
        stored_bytes = hub.stored_bytes(model, ask_hub=not dry_run)
        checked_shape(model, config, stored_bytes)
    except LabError as error:
        if not dry_run or (config is None and "max_model_len" in settings):
            say(f"Continuing without knowing whether {model} fits: {error}")

    def why_no_fit(variant: Variant[S]) -> str | None:
        checks = engine_checks.StartChecks(variant.spec, lab, variant.spec.fewest_tokens, config, stored_bytes)
        return checks.unusable_gpus(model).get(variant.spec.site)

    accepted, refused = check_each(variants, why_no_fit)
    return refused + [variant.misfit(reason) for variant, reason in accepted if reason]


def submit(cluster: Cluster, plan: WorkflowPlan, rerun_of: Object | None = None) -> str:
    """Returns the workflow's name. `rerun_of` is the workflow whose failed branches these are."""
    kube, spec, name = cluster.kube, plan.spec, workflow.new_name(plan.spec.name)
    if not kube.get("Deployment", "labctl-operator"):
        raise LabError("the lab's operator is not installed; run `labctl up`")
    if missing := [gpu for gpu in spec.gpu if gpu not in cluster.lab.gpus]:
        raise InputError(f"the cluster does not know {missing[0]} yet; run `labctl up`")
    lab_defaults.check_limits(spec, cluster.lab)  # The lab file may have been edited since `up`.
    with cluster.share() as share:
        runtime.install(cluster, share)
        for folder, files in plan.uploads.items():
            share.put(folder, files)
        if rerun_of and spec.has_final_step:  # That step must also weigh the runs that succeeded the first time.
            kept = [each for each in workflow.branches(spec) if each not in plan.branches]
            names = [name for each in kept for name in (f"{each.key}.run", f"m{each.model}.json")]
            script = 'mkdir -p "$2" && cd "$1" && to=$2 && shift 2 && for f; do [ ! -e "$f" ] || cp "$f" "$to"; done'
            folders = shared_state.folder_of(name_of(rerun_of)), shared_state.folder_of(name)
            share.shell("copy the earlier runs", script, *folders, *names)
    if variables := spec.secret_variables():
        cluster.store_secret(name, variables)
    created = kube.create(workflow.render_workflow(spec, cluster.lab, name, plan.branches))
    if variables:
        kube.patch("Secret", name, {"metadata": {"ownerReferences": owned_by(created)}})
    return name
