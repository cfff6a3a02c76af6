"""genai-perf's profile_export.json."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labctl.adapters.imports.found import Found
from labctl.adapters.tools import genaiperf
from labctl.core.results import Load


def read(path: Path) -> Iterator[Found]:
    for experiment in genaiperf.experiments(path):
        sent = list(genaiperf.requests_of(experiment))
        first, mode, value = sent[0], experiment.experiment["mode"], experiment.experiment["value"]
        if not first.payload.get("stream"):
            raise ValueError("it was measured without --streaming, and so holds no TTFT")
        span_s = max(each.sent_s for each in sent) - min(each.sent_s for each in sent)
        rate = float(value or f"{(len(sent) - 1) / (span_s or 1):.3g}")  # A fixed schedule states none.
        load = Load(concurrency=int(value)) if mode == "concurrency" and value else Load(rate=rate)
        started_s = min(each.sent_s for each in sent) + time.time() - time.monotonic()
        found = Found("genai-perf", first.payload["model"], load, started_s, [each.finished() for each in sent])
        found.spec["endpoint"] = "chat" if "messages" in first.payload else "completions"
        with contextlib.suppress(OSError, ValueError, KeyError):
            _add_settings(
                found, json.loads(path.with_name(f"{path.stem}_genai_perf.json").read_bytes())["input_config"]
            )
        yield found


def _add_settings(found: Found, config: dict[str, Any]) -> None:
    inputs, found.tokenizer = config["input"], config["tokenizer"]["name"]
    if inputs["file"] or inputs["payload_file"]:
        found.spec["prompts"] = inputs["file"] or inputs["payload_file"]
    else:
        found.spec |= {
            "input_tokens": inputs["synthetic_tokens"]["mean"],
            "input_stddev": inputs["synthetic_tokens"]["stddev"],
        }
    if inputs["output_tokens"]["mean"]:
        found.spec |= {
            "output_tokens": inputs["output_tokens"]["mean"],
            "output_stddev": inputs["output_tokens"]["stddev"],
        }
