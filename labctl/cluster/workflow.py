"""From a spec to its Workflow. The command, the operator and the UI's templates all use this."""

import itertools
import json
import re
import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from labctl.cluster.workflow_spec import WorkflowSpec
from labctl.core.errors import InputError
from labctl.core.gpus import slug
from labctl.core.notation import model_slug, short_name
from labctl.engines import engine_of
from labctl.kube.client import Object, annotations_of
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import MAX_GPUS
from labctl.spec.variants import Variant, combination_count, variant_of

SPEC = "labctl.dev/spec"
S = TypeVar("S", bound=EngineOptions)
_ENDS = ("Succeeded", "Failed", "Errored", "Omitted")
_SHOWN = (
    "study",
    "model",
    "gpu",
    "tool",
    "rate",
    "concurrency",
    "speed",
    "requests",
    "duration",
    "input_tokens",
    "output_tokens",
    "replicas",
)


class Branch(NamedTuple):
    """One model, by its place in the spec, on one GPU. Further parts share its work, as shards or extra workers."""

    model: int
    # The name of the GPU or of the endpoint.
    gpu: str
    part: int = 0
    # In a matrix: as in `Variant.combination`.
    combination: int = 0

    @classmethod
    def parse(cls, place: str, gpu: str) -> "Branch":
        variant, _, part = place.partition(".")
        model, _, combination = variant.partition("v")
        return cls(int(model), gpu, int(part or 0), int(combination or 0))

    @staticmethod
    def model_of(key: str) -> int:
        return Branch.parse(key.partition(".")[0], "").model

    @property
    def place(self) -> str:
        """Such as 0, 0.1 for a second part, or 0v1 for a second combination."""
        return f"{self._model_and_combination}.{self.part}".removesuffix(".0")

    @property
    def _model_and_combination(self) -> str:
        return f"{self.model}v{self.combination}".removesuffix("v0")

    @property
    def key(self) -> str:
        return f"{self.place}.{self.gpu}"

    @property
    def run_key(self) -> str:
        """The key of the first part, which has the run."""
        return self._replace(part=0).key

    def task(self, spec: EngineOptions) -> str:
        """A task's name may not begin with a digit."""
        part = f"part{self.part + 1}" if self.part else ""
        words = [f"m{self._model_and_combination}", model_slug(spec.model[self.model]), slug(self.gpu)]
        if spec.is_matrix:
            own = self.variant(spec).spec
            words.append(slug(f"{own.variant or ''} {own.workload or ''}")[:50].strip("-"))
        return "-".join(filter(None, (*words, part)))

    def variant(self, spec: S) -> Variant[S]:
        return variant_of(spec, spec.model[self.model], self.gpu, self.combination)

    @property
    def fetch_task(self) -> str:
        return f"fetch-m{self.model}"


def new_name(study: str) -> str:
    return f"{study}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def branches(spec: EngineOptions) -> list[Branch]:
    """In the order of the spec's variants."""
    places = itertools.product(
        range(len(spec.model)), spec.sites, range(combination_count(spec)), range(spec.parallel or 1)
    )
    return [Branch(model, site, part, combination) for model, site, combination, part in places]


class Gate(NamedTuple):
    """What a branch of several GPUs passes before it takes them one by one.

    All the branches on one kind of GPU share the semaphore of the widest. With one for each width, they could each
    hold some GPUs and deadlock.
    """

    width: int
    widest: int

    @property
    def template(self) -> str:
        return f"gate-{self.width}-of-{self.widest}" if self.width < self.widest else f"gate-{self.width}"


def _width(spec: EngineOptions, branch: Branch, lab: Lab) -> int:
    """The GPUs that a branch holds. A variant that is refused holds one, until its step has reported why."""
    if not spec.gpu:
        return 0
    own = branch.variant(spec).spec if spec.is_matrix else spec
    try:
        width = engine_of(own).most_gpus_per_replica(own) * own.replicas
    except InputError:
        return 1
    gpu = lab.gpus.get(branch.gpu)
    return 1 if spec.is_matrix and width > min(gpu.max_count if gpu else MAX_GPUS, MAX_GPUS) else width


def render_workflow(
    spec: WorkflowSpec, lab: Lab, name: str, only: Collection[Branch] | None = None, under_mutex: bool = False
) -> Object:
    """`spec` must have the lab's defaults. `under_mutex` says that its parent holds the GPUs' mutexes."""
    fields = fields_of_spec(spec)
    chosen = [branch for branch in branches(spec) if only is None or branch in only]
    shown = {field: _plain(fields[field]) for field in _SHOWN if field in fields}
    models = _plain([short_name(model) for model in spec.model])
    widths = {branch: _width(spec, branch, lab) for branch in chosen}
    widest = {gpu: max((widths[each] for each in chosen if each.gpu == gpu), default=0) for gpu in spec.gpu}
    gates = {branch: Gate(width, widest[branch.gpu]) for branch, width in widths.items() if width > 1}
    (rendered,) = render(
        lab,
        "workflows/bench",
        name=name,
        spec=spec,
        spec_json=json.dumps(fields),
        title=f"{spec.title_prefix}{models[:80]} on {shown.get('gpu', 'a service')[:60]}",
        description=f"{spec.outline[:130]}, by {spec.load_tool}",
        under_mutex=under_mutex,
        parameters=shown,
        models=sorted({branch.model for branch in chosen}),
        branches=chosen,
        after_all=" && ".join(f"({' || '.join(f'{each.task(spec)}.{end}' for end in _ENDS)})" for each in chosen),
        width=max(widths.values(), default=0),
        gates=gates,
    )
    return rendered


def fields_of_spec(spec: WorkflowSpec) -> dict[str, Any]:
    """What a workflow stores, and `spec_fields` reads back."""
    return {"study": spec.name} | spec.as_file(spec.given - {"results"})


def spec_fields(workflow: Object) -> dict[str, Any]:
    return dict(json.loads(annotations_of(workflow)[SPEC]))


def _plain(value: object) -> str:
    """For display: with nothing that Argo would substitute or render."""
    items = value if isinstance(value, list) else [value]
    text = ", ".join(f"{item:g}" if isinstance(item, float) else str(item) for item in items)
    return re.sub(r"[^\w ,./-]", "?", text)[:1000]
