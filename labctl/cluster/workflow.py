"""From a spec to its Workflow. The command, the operator and the UI's templates all come through here."""

import itertools
import json
import re
import secrets
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.core.notation import short_name
from labctl.engines.triton import triton_server
from labctl.engines.vllm import vllm_settings
from labctl.kube.client import Object, annotations_of
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.spec.spec import Spec, parse_spec

SPEC = "labctl.dev/spec"
FILE_FIELDS = ("prompts", "trace", "ca_cert")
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
    """One model, by its place in the spec, on one GPU. Parts after the first work beside it."""

    model: int
    gpu: str
    part: int = 0

    @classmethod
    def parse(cls, place: str, gpu: str) -> "Branch":
        model, _, part = place.partition(".")
        return cls(int(model), gpu, int(part or 0))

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

    def task(self, spec: Spec) -> str:
        """A task's name may not begin with a digit."""
        return "-".join(
            filter(
                None,
                (
                    f"m{self.model}",
                    model_slug(spec.model[self.model]),
                    self.gpu,
                    f"part{self.part + 1}" * bool(self.part),
                ),
            )
        )


def model_slug(model: str) -> str:
    return gpus.slug(short_name(model))[:20].strip("-")


def new_name(study: str = "bench") -> str:
    return f"{study}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def branches(spec: Spec) -> list[Branch]:
    return [
        Branch(*each)
        for each in itertools.product(range(len(spec.model)), spec.gpu or ["url"], range(spec.parallel or 1))
    ]


def gpus_of_an_engine(spec: Spec, settings: Mapping[str, Any] | None = None) -> int:
    """With `settings` over the spec's; without them, the most that any in its space needs."""
    if spec.engine == "triton":
        for tried in (spec.set, *({name: value} for name, each in spec.space.items() for value in each.ends)):
            triton_server.Settings.parse(tried)
        return 1
    if settings is None:
        for name, dimension in spec.space.items():
            for value in dimension.ends:
                vllm_settings.parse({name: value})
        settings = {name: max(each.ends) for name, each in spec.space.items() if name in vllm_settings.PARALLEL}
        return max(gpus_of_an_engine(spec, settings), gpus_of_an_engine(spec, {}))
    needed, given = vllm_settings.gpus_needed(vllm_settings.parse({**spec.set, **settings})), spec.resources.get("gpu")
    if given and not (given.isdecimal() and int(given) >= needed):
        raise InputError(f"--resources gpu must be a whole number, and at least the {needed} that the settings need")
    return int(given or needed)


def workflow(
    spec: Spec, lab: Lab, name: str, only: Collection[Branch] | None = None, under_mutex: bool = False
) -> Object:
    """`spec` must be resolved. `under_mutex` is for the child of a workflow that holds the GPUs' mutexes."""
    given = spec.model_dump(exclude_defaults=True).keys()
    fields = {field: value for field, value in spec.as_file().items() if field in given}
    chosen = [branch for branch in branches(spec) if only is None or branch in only]
    shown = {field: _plain(fields[field]) for field in _SHOWN if field in fields}
    models = _plain([short_name(model) for model in spec.model])
    (rendered,) = render(
        lab,
        "workflows/bench",
        name=name,
        spec=spec,
        spec_json=json.dumps(fields),
        title=f"{spec.study}: " * (spec.study != "bench") + f"{models[:80]} on {shown.get('gpu', 'a service')[:60]}",
        description=f"{spec.outline[:130]}, by {spec.tool}",
        under_mutex=under_mutex,
        parameters=shown,
        models=sorted({branch.model for branch in chosen}),
        branches=chosen,
        recommends=spec.study == "size" and bool(spec.gpu),
        after_all=" && ".join(f"({' || '.join(f'{each.task(spec)}.{end}' for end in _ENDS)})" for each in chosen),
        width=gpus_of_an_engine(spec) * spec.replicas if spec.gpu else 0,
    )
    return rendered


def spec_of(workflow: Object) -> Spec:
    return parse_spec({}, json.loads(annotations_of(workflow)[SPEC]))


def _plain(value: object) -> str:
    """For display: with nothing that Argo would substitute or render."""
    items = value if isinstance(value, list) else [value]
    text = ", ".join(f"{item:g}" if isinstance(item, float) else str(item) for item in items)
    return re.sub(r"[^\w ,./-]", "?", text)[:1000]
