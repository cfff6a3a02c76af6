"""One model's answers, or one shard of them, on any site."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from labctl.core.messages import is_text_part
from labctl.core.notation import short_name
from labctl.core.progress import Progress
from labctl.files.atomic import checksum, digest
from labctl.measure.loadgen import worker
from labctl.serving.server import Site
from labctl.store import run_folders
from labctl.studies.batch import Batch, answer_store, request_file
from labctl.studies.batch.adaptive_concurrency import Window
from labctl.studies.batch.replies import Request
from labctl.studies.batch.sender import Sender

_MOST_IN_FLIGHT = 1024
# Room for a chat template, and the context of a model that does not say how much it holds.
_TEMPLATE_TOKENS, _USUAL_CONTEXT = 256, 32_768
# What an answer depends on, beside the prompts and the model.
_BEARING = (
    "url",
    "gpu",
    "engine",
    "adapter",
    "tokenizer",
    "set",
    "endpoint",
    "body",
    "tag",
    "system",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
)


def request_settings(spec: Batch) -> dict[str, object]:
    fields = spec.as_file()
    return {name: fields[name] for name in _BEARING}


def folder_of(spec: Batch, model: str, fingerprint: str) -> Path:
    """Its name says what was asked of which model, so answers to anything else are never found in it."""
    assert spec.prompts
    asked = [checksum(spec.prompts), model, fingerprint, request_settings(spec)]
    return answer_store.folder_of(run_folders.root(spec.results), digest(json.dumps(asked, sort_keys=True)))


def answer(spec: Batch, site: Site, folder: Path, progress: Progress, part: int = 0) -> None:
    """Asks for what `folder` lacks. With nothing to ask, no engine starts."""
    assert spec.prompts
    path, system = spec.prompts, [{"role": "system", "content": spec.system}] if spec.system else []
    with answer_store.Answers(folder, request_file.count(path)) as kept:
        answered = kept.answered
    sampling = {name: value for name, value in spec.as_file(request_file.SAMPLING).items() if value is not None}

    def rows() -> Iterator[tuple[int, Request]]:
        for row, request in request_file.unanswered(path, answered, part, spec.parallel or 1):
            yield row, Request([*system, *request.messages], request.max_tokens, sampling | request.fields)

    count, longest = _survey(rows(), spec, site)
    if earlier := answered.count(1):
        source = "an unfinished batch" if spec.url else "an earlier batch with the same weights and settings"
        progress.say(f"{site.model}: reusing {earlier:,} answers from {source}. Pass a new --tag to ask for all again.")
    if not count:
        return
    tokens = min(longest, site.context_tokens or _USUAL_CONTEXT)
    price = (each := spec.price.get(spec.site)) and each * site.gpus_for({})
    with answer_store.Appender(folder, price) as appender, site.serving(tokens, folder / "logs", {}) as server:
        appender.ready()
        for note in (*server.notes, *server.doubts):
            progress.say(note)
        most = min(spec.concurrency[0] if spec.concurrency else _MOST_IN_FLIGHT, worker.raise_open_file_limit() // 2)
        window = Window(most, most) if spec.concurrency else Window(most)
        endpoint = dataclasses.replace(server.endpoint, body={"ignore_eos": None} | dict(server.endpoint.body))
        with contextlib.closing(
            Sender(endpoint, rows(), spec.max_tokens, window, spec.timeout, appender.add)
        ) as sender:
            while not sender.done:
                sender.run(0.05)
                appender.flush()
                server.check()
                over = sender.answered + sender.failed
                progress.advance(short_name(site.model)[:24], over / count, over, sender.failed, len(sender.in_flight))
        if sender.failed:
            server.confirm()
    progress.say(f"{site.model}: {sender.answered:,} rows answered, {sender.failed:,} failed")


def _survey(rows: Iterator[tuple[int, Request]], spec: Batch, site: Site) -> tuple[int, int]:
    """How many rows there are to ask, and the tokens of the longest with its answer."""
    count = longest = 0
    most = site.context_tokens or _USUAL_CONTEXT
    for _, request in rows:
        count += 1
        if longest >= most:
            continue
        # No text has more tokens than bytes.
        is_text = all(isinstance(each["content"], str) and len(each) == 2 for each in request.messages)
        if is_text and "tools" not in request.fields:
            tokens = sum(len(each["content"].encode()) for each in request.messages) + _TEMPLATE_TOKENS
        else:
            is_text, tokens = False, len(msgspec.json.encode(request)) + 2 * _TEMPLATE_TOKENS
            if any(
                isinstance(each["content"], list) and not all(map(is_text_part, each["content"]))
                for each in request.messages
            ):
                tokens = most  # The tokens of an image cannot be known from its address.
        output = request.max_tokens or spec.max_tokens
        # Counting a million prompts would take longer than a little spare context costs.
        if is_text and site.tokenizer and tokens > 4 * _TEMPLATE_TOKENS and tokens + output > longest:
            tokens = site.tokenizer.count_prompt(request.messages, spec.endpoint == "chat") or tokens
        longest = max(longest, tokens + output)
    return count, longest
