"""The base class of the external load tools, and the data that goes to and comes from them."""

import json
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from labctl.core.request_kinds import kind_of_body
from labctl.measure.loadgen.exchange import Exchange, FinishedRequest
from labctl.measure.loadgen.sse import StreamedResponse
from labctl.serving.endpoint import Endpoint
from labctl.system import processes, programs
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival


class PlannedRequest(NamedTuple):
    payload: dict[str, Any]
    # None if the load is a concurrency.
    due_ms: int | None


class ExportedRequest(NamedTuple):
    """A request from a tool's export. Times are seconds on this machine's monotonic clock."""

    payload: dict[str, Any]
    sent_s: float
    end_s: float
    response: StreamedResponse

    def finished(self) -> FinishedRequest:
        """For a request that labctl did not schedule, whose latency therefore starts when it was sent."""
        kind = kind_of_body(self.payload)
        conversation = Conversation(kind.messages(self.payload[kind.prompt_field]), (), 0)
        exchange = Exchange(Arrival(0, None, 1), conversation, b"", response=self.response, start_s=self.sent_s)
        return exchange.finished(self.end_s, forced_length=False)


@dataclass(frozen=True)
class ToolRun:
    """What a tool needs to send one point."""

    endpoint: Endpoint
    requests: Sequence[PlannedRequest]
    concurrency: int | None
    folder: Path
    tokenizer: Path | None
    timeout_s: float
    arguments: Sequence[str]

    @property
    def log(self) -> Path:
        return self.folder / "output.log"


class ToolAbortedError(Exception):
    """The tool stopped without writing an export. The message says why."""


class ExternalTool(ABC):
    name: str
    # The pip requirements. The first is the tool itself.
    requirements: Sequence[str]

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        if on_path := shutil.which(self.name):
            self.program, self.version = Path(on_path).resolve(), f"as on PATH ({on_path})"
            return
        self.version = self.requirements[0].partition("==")[2]
        # A virtual environment works only with the Python version that created it.
        name = f"{self.name}-{self.version}-{sys.implementation.cache_tag}"
        self.program = programs.once(name, self._install, self.name, "with pip", say) / "bin" / self.name

    @abstractmethod
    def command(self, run: ToolRun) -> list[str]:
        """Writes the tool's input file into the run's folder, and returns the command line."""

    @abstractmethod
    def read(self, run: ToolRun) -> Iterator[ExportedRequest]:
        """Reads the tool's export. Raises `ToolAbortedError` if there is none."""

    def watch(self, run: ToolRun) -> None:  # noqa: B027 (it is optional)
        """Raises `ToolAbortedError` if the tool has failed but its process has not exited."""

    def environment(self) -> dict[str, str]:
        # In offline mode AIPerf mistakes a tokenizer's folder for a hub id. Neither tool needs a hub token.
        unwanted = ("HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "PYTHONPATH")
        inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
        path = f"{self.program.parent}{os.pathsep}{os.environ.get('PATH', '')}"
        return inherited | {"PATH": path, "no_proxy": "*", "NO_PROXY": "*", "COLUMNS": "200"}

    def _install(self, prefix: Path) -> None:
        processes.run([sys.executable, "-m", "venv", prefix], "create a virtual environment")
        programs.pip(prefix / "bin" / "python", *self.requirements)

    def _shared_options(self, run: ToolRun) -> list[str]:
        endpoint = run.endpoint
        return [
            *(str(self.program), "profile", "--streaming", f"--model={endpoint.model}", f"--url={endpoint.origin}"),
            f"--endpoint-type={endpoint.kind.tool_endpoint_type}",
            f"--tokenizer={run.tokenizer or _blank_tokenizer(run.folder)}",
            f"--artifact-dir={run.folder}",
            *([f"--concurrency={run.concurrency}"] if run.concurrency else []),
        ]


def write_lines(path: Path, run: ToolRun, line: Callable[[dict[str, Any]], dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for payload, due_ms in run.requests:
            print(json.dumps(line(payload) | ({} if due_ms is None else {"timestamp": due_ms})), file=file)
    return path


def parse_response(reads: Iterable[tuple[bytes, float]], end_s: float, status: int = 200) -> StreamedResponse:
    """Parses the body of a response with the same parser as the builtin load generator."""
    response = StreamedResponse()
    response.feed(b"HTTP/1.0 %d \r\n\r\n" % status, 0)  # With no length in the head, the body lasts until `eof`.
    for data, at_s in reads:
        response.feed(data, at_s)
    response.eof(end_s)
    response.release()
    return response


def _blank_tokenizer(folder: Path) -> Path:
    """The tools require a tokenizer, although labctl writes the prompts and the server counts the tokens."""
    (blank := folder / "no-tokenizer").mkdir(exist_ok=True)
    model = {"type": "WordLevel", "vocab": {"w": 0}, "unk_token": "w"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w", "eos_token": "w"}
    (blank / "tokenizer.json").write_text(json.dumps(tokenizer))
    (blank / "tokenizer_config.json").write_text(json.dumps(config))
    return blank
