"""`labctl batch`: a file of prompts through a list of models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from labctl.core.errors import InputError
from labctl.core.validation import Check
from labctl.engines import engine_of
from labctl.spec.base import Section, internal, option
from labctl.spec.load import Concurrencies, Seed
from labctl.spec.target import EndpointOptions
from labctl.spec.value_types import MAX_GPUS, MAX_TOKENS, Name, Tokens, Values, number, whole_number
from labctl.studies.study_types import ENGINE_START_S, Study

if TYPE_CHECKING:
    from labctl.cluster.current_step import Step
    from labctl.cluster.workflow import Branch
    from labctl.core.progress import Progress
    from labctl.lab.config import Lab
    from labctl.serving.server import Site

_MOST_SHARDS = 4
# Fewer rows than this are answered before another engine would have started.
_ROWS_PER_SHARD = 5000
# The default deadline assumes an engine as slow as this.
_TOKENS_PER_S = 100


class Batch(Study, EndpointOptions):
    name = "batch"

    parallel: Annotated[int, whole_number(1, MAX_GPUS)] | None = option(
        Section.CLUSTER, "N", f"Engines that share the rows of each model. [up to {_MOST_SHARDS}]", cluster_only=True
    )
    concurrency: Concurrencies = option(
        Section.LOAD, "C", "The most requests in flight. [as many as saturate the server]", default=[], repeatable=True
    )
    system: Annotated[str, Check(max_length=100_000)] | None = option(Section.ANSWERS, "TEXT", "A system prompt.")
    max_tokens: Tokens = option(Section.ANSWERS, "N", "The longest answer. [512]", default=512)
    temperature: Annotated[float, number(ge=0, le=100)] = option(
        Section.ANSWERS, "T", "The sampling temperature. [0: always the likeliest token]", default=0.0
    )
    top_p: Annotated[float, number(gt=0, le=1)] | None = option(
        Section.ANSWERS, "P", "Sample from the likeliest tokens that together have this probability."
    )
    top_k: Annotated[int, whole_number(1, MAX_TOKENS)] | None = option(
        Section.ANSWERS, "K", "Sample from this many of the likeliest tokens."
    )
    seed: Seed | None = option(Section.ANSWERS, "N", "Sent with each request, to make sampling repeatable.")
    tag: Values[Name] = option(
        Section.RESULTS, "TAG", "Answers stored under another tag are not reused.", default=[], repeatable=True
    )

    # The requests that were extracted from the user's file, one on each line, and how many rows it has.
    prompts: Path | None = internal(None)
    rows: int = internal(0)

    def check(self) -> None:
        super().check()
        if len(self.gpu) > 1 or len(self.concurrency) > 1:
            raise InputError("a batch takes one --gpu, and at most one --concurrency")

    @property
    def outline(self) -> str:
        return "a file of prompts"

    def time_per_model_s(self, trace_s: float | None) -> float:
        return ENGINE_START_S + self.rows * self.max_tokens / _TOKENS_PER_S

    def with_cluster_defaults(self, lab: "Lab") -> Self:
        from labctl.lab.config import Gpu

        if self.parallel or not self.gpu:
            return self
        gpus_each = engine_of(self).most_gpus_per_replica(self)
        room = lab.gpus.get(self.site, Gpu()).max_count // gpus_each // len(self.model)
        return self.changed(parallel=max(1, min(room, _MOST_SHARDS, self.rows // _ROWS_PER_SHARD)))

    def run_branch(self, step: "Step", branch: "Branch", site: "Site", progress: "Progress") -> None:
        from labctl.cluster import shared_state
        from labctl.studies.batch.answer_reuse import answer_folder
        from labctl.studies.batch.model_runner import answer_rows

        folder = answer_folder(self, site.model, site.fingerprint)
        shared_state.point_to(step.folder / f"{branch.key}.answers", folder)
        answer_rows(self, site, folder, progress, branch.part)

    def advice_after_workflow(self, name: str, failed: bool) -> str:
        return "Run the same `labctl batch` command again to write the output."
