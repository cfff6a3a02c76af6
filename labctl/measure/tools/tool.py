"""What the outside load tools have in common."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from labctl.core.messages import user
from labctl.measure.loadgen.exchange import Exchange, Finished
from labctl.measure.loadgen.sse import Answer
from labctl.serving.endpoint import Endpoint
from labctl.system import processes, programs
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival


class Planned(NamedTuple):
    payload: dict[str, Any]
    # None under a concurrency.
    due_ms: int | None


class Sent(NamedTuple):
    """A request as a tool's export has it. Times are seconds on this machine's monotonic clock."""

    payload: dict[str, Any]
    sent_s: float
    end_s: float
    answer: Answer

    def finished(self) -> Finished:
        """With no plan to hold it against: it starts when it was sent."""
        talk = Conversation(self.payload.get("messages") or [user(str(self.payload["prompt"]))], (), 0)
        return Exchange(Arrival(0, None, 1), talk, b"", answer=self.answer, start_s=self.sent_s).finished(
            self.end_s, False
        )


@dataclass(frozen=True)
class Order:
    endpoint: Endpoint
    requests: Sequence[Planned]
    concurrency: int | None
    folder: Path
    tokenizer: Path | None
    timeout_s: float
    arguments: Sequence[str]

    @property
    def log(self) -> Path:
        return self.folder / "output.log"


class AbortedError(Exception):
    """The tool ended with no export. The message says why."""


class Tool:
    name: str
    # The first is the tool itself.
    requirements: Sequence[str]

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        if found := shutil.which(self.name):
            self.program, self.version = Path(found).resolve(), f"as on PATH ({found})"
            return
        self.version = self.requirements[0].partition("==")[2]
        # An environment works only with the Python that made it.
        name = f"{self.name}-{self.version}-{sys.implementation.cache_tag}"
        self.program = programs.once(name, self._install, self.name, "with pip", say) / "bin" / self.name

    def command(self, order: Order) -> list[str]:
        """Write the tool's input into the order's folder, and return what sends it."""
        raise NotImplementedError

    def read(self, order: Order) -> Iterator[Sent]:
        """Raises AbortedError if there is no export."""
        raise NotImplementedError

    def watch(self, order: Order) -> None:
        """Raises AbortedError if the tool has given up, though it still runs."""

    def environment(self) -> dict[str, str]:
        # Offline, AIPerf takes a tokenizer's folder for a hub id. Neither tool has anything to fetch.
        unwanted = ("HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "PYTHONPATH")
        inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
        path = f"{self.program.parent}{os.pathsep}{os.environ.get('PATH', '')}"
        return inherited | {"PATH": path, "no_proxy": "*", "NO_PROXY": "*", "COLUMNS": "200"}

    def _install(self, prefix: Path) -> None:
        processes.run([sys.executable, "-m", "venv", prefix], "make an environment")
        programs.pip(prefix / "bin" / "python", *self.requirements)

    def _shared_options(self, order: Order) -> list[str]:
        endpoint = order.endpoint
        return [
            *(str(self.program), "profile", "--streaming", f"--model={endpoint.model}", f"--url={endpoint.origin}"),
            f"--endpoint-type={endpoint.kind.tool_endpoint_type}",
            f"--tokenizer={order.tokenizer or _blank_tokenizer(order.folder)}",
            f"--artifact-dir={order.folder}",
            *([f"--concurrency={order.concurrency}"] if order.concurrency else []),
        ]


def write_lines(path: Path, order: Order, line: Callable[[dict[str, Any]], dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for payload, due_ms in order.requests:
            print(json.dumps(line(payload) | ({} if due_ms is None else {"timestamp": due_ms})), file=file)
    return path


def answer_of(reads: Iterable[tuple[bytes, float]], end_s: float, status: int = 200) -> Answer:
    """The body of a response, through the parser that the builtin tool uses."""
    answer = Answer()
    answer.skip_http(status)
    for data, at_s in reads:
        answer.feed(data, at_s)
    answer.eof(end_s)
    answer.release()
    return answer


def _blank_tokenizer(folder: Path) -> Path:
    """The tools start only with a tokenizer, though the prompts are ready made and the server counts the tokens."""
    (blank := folder / "no-tokenizer").mkdir(exist_ok=True)
    model = {"type": "WordLevel", "vocab": {"w": 0}, "unk_token": "w"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w", "eos_token": "w"}
    (blank / "tokenizer.json").write_text(json.dumps(tokenizer))
    (blank / "tokenizer_config.json").write_text(json.dumps(config))
    return blank
