"""From a spec to its Workflow. The command, the operator and the UI's templates all use this."""

import itertools
import json
import re
import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple

from labctl.cluster.workflow_spec import WorkflowSpec
from labctl.core.notation import model_slug, short_name
from labctl.engines import engine_of
from labctl.kube.client import Object, annotations_of
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.spec.target import EngineOptions

SPEC = "labctl.dev/spec"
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
    gpu: str
    part: int = 0

    @classmethod
    def parse(cls, place: str, gpu: str) -> "Branch":
        model, _, part = place.partition(".")
        return cls(int(model), gpu, int(part or 0))

    @staticmethod
    def model_of(key: str) -> int:
        return int(key.partition(".")[0])

    @property
    def place(self) -> str:
        return f"{self.model}.{self.part}".removesuffix(".0")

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
        return "-".join(filter(None, (f"m{self.model}", model_slug(spec.model[self.model]), self.gpu, part)))

    @property
    def fetch_task(self) -> str:
        return f"fetch-m{self.model}"


def new_name(study: str) -> str:
    return f"{study}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def branches(spec: EngineOptions) -> list[Branch]:
    return [
        Branch(*each)
        for each in itertools.product(range(len(spec.model)), spec.gpu or ["url"], range(spec.parallel or 1))
    ]


def render_workflow(
    spec: WorkflowSpec, lab: Lab, name: str, only: Collection[Branch] | None = None, under_mutex: bool = False
) -> Object:
    """`spec` must have the lab's defaults. `under_mutex` says that its parent holds the GPUs' mutexes."""
    fields = fields_of_spec(spec)
    chosen = [branch for branch in branches(spec) if only is None or branch in only]
    shown = {field: _plain(fields[field]) for field in _SHOWN if field in fields}
    models = _plain([short_name(model) for model in spec.model])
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
        width=engine_of(spec).most_gpus_per_replica(spec) * spec.replicas if spec.gpu else 0,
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
