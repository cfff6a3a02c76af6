"""`labctl serve`: one engine, for as long as it is wanted."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from labctl.core.errors import InputError
from labctl.spec.base import Section, option
from labctl.spec.target import ReplicasOption
from labctl.spec.value_types import Seconds, whole_number
from labctl.studies.study_types import Study

if TYPE_CHECKING:
    from labctl.cluster.current_step import Step
    from labctl.cluster.workflow import Branch
    from labctl.core.progress import Progress
    from labctl.serving.server import Server, Site

# Unless the settings say otherwise, a request and its answer may have this many tokens.
_DEFAULT_TOKENS = 4095
_DEFAULT_DEADLINE_S = 3600
# On the cluster it stops this long before the deadline, so that the workflow succeeds.
_MARGIN_S = 10


class Serve(Study, ReplicasOption):
    name = "serve"

    port: Annotated[int, whole_number(1, 65535)] | None = option(
        Section.MODEL, "N", "The port on this machine. [a free one]"
    )
    deadline: Seconds | None = option(Section.MODEL, "TIME", "Stop after this long. [1h on the cluster]")

    def check(self) -> None:
        super().check()
        if len(self.model) * len(self.gpu) > 1:
            raise InputError("serve takes one model and one --gpu")

    @property
    def outline(self) -> str:
        return "an engine to try by hand"

    def time_per_model_s(self, trace_s: float | None) -> float:
        return _DEFAULT_DEADLINE_S

    def default_deadline_s(self, trace_s: float | None = None) -> int:
        return _DEFAULT_DEADLINE_S

    @contextlib.contextmanager
    def serving(self, site: "Site", seconds: float) -> "Iterator[Server]":
        """Yields the server once it is ready, and then keeps it running until `seconds` after the call."""
        import tempfile

        from labctl.system import processes

        until_s = time.monotonic() + seconds
        tokens = min(_DEFAULT_TOKENS, site.context_tokens or _DEFAULT_TOKENS)
        with tempfile.TemporaryDirectory() as logs, site.serving(tokens, Path(logs), {}) as server:
            yield server
            while time.monotonic() < until_s:
                server.check()
                processes.pause(0.2)

    def run_branch(self, step: "Step", branch: "Branch", site: "Site", progress: "Progress") -> None:
        from labctl.cluster import workflow_status

        with self.serving(site, step.left_s - _MARGIN_S) as server:
            progress.say(f"Serving at {server.endpoint.address}")
            workflow_status.annotate(
                step.cluster.kube, step.pod, {workflow_status.SERVING_URL: server.endpoint.address}
            )
