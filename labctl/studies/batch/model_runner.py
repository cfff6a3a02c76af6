"""Sends the unanswered rows of a batch, or one shard of them, to one model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import msgspec

from labctl.core.messages import is_text_part
from labctl.core.notation import short_name
from labctl.core.progress import Progress
from labctl.measure.loadgen import worker
from labctl.serving.server import Site
from labctl.studies.batch import Batch, request_file
from labctl.studies.batch.adaptive_concurrency import AdaptiveConcurrency
from labctl.studies.batch.answer_store import AnswerWriter, StoredAnswers
from labctl.studies.batch.request_file import RowRequest
from labctl.studies.batch.sender import RowSender

_MAX_IN_FLIGHT = 1024
# Room for the tokens that a chat template adds.
_TEMPLATE_TOKENS = 256
# Assumed for a model that does not state its context length.
_DEFAULT_CONTEXT_TOKENS = 32_768


def answer_rows(spec: Batch, site: Site, folder: Path, progress: Progress, shard: int = 0) -> None:
    """Sends the rows that have no answer in `folder`. If there are none, no engine starts."""
    assert spec.prompts
    path, system = spec.prompts, [{"role": "system", "content": spec.system}] if spec.system else []
    with StoredAnswers(folder, request_file.count_rows(path)) as stored:
        answered = stored.answered
    sampling = {name: value for name, value in spec.as_file(request_file.SAMPLING).items() if value is not None}

    def rows() -> Iterator[tuple[int, RowRequest]]:
        for row, request in request_file.unanswered_rows(path, answered, shard, spec.parallel or 1):
            yield row, RowRequest([*system, *request.messages], request.max_tokens, sampling | request.fields)

    count, longest = _count_and_longest(rows(), spec, site)
    if reused := answered.count(1):
        source = "an unfinished batch" if spec.url else "an earlier batch with the same weights and settings"
        progress.say(f"{site.model}: reusing {reused:,} answers from {source}. Pass a new --tag to resend every row.")
    if not count:
        return
    tokens = min(longest, site.context_tokens or _DEFAULT_CONTEXT_TOKENS)
    price = (gpu_price := spec.price.get(spec.site)) and gpu_price * site.gpus_for({})
    with AnswerWriter(folder, price) as writer, site.serving(tokens, folder / "logs", {}) as server:
        writer.mark_engine_ready()
        for note in (*server.notes, *server.problems):
            progress.say(note)
        limit = min(spec.concurrency[0] if spec.concurrency else _MAX_IN_FLIGHT, worker.raise_open_file_limit() // 2)
        concurrency = AdaptiveConcurrency(limit, size=limit) if spec.concurrency else AdaptiveConcurrency(limit)
        endpoint = dataclasses.replace(server.endpoint, body={"ignore_eos": None} | dict(server.endpoint.body))
        with contextlib.closing(
            RowSender(endpoint, rows(), spec.max_tokens, concurrency, spec.timeout, writer.add)
        ) as sender:
            while not sender.done:
                sender.run(0.05)
                writer.flush()
                server.check()
                finished = sender.answered + sender.failed
                progress.advance(
                    short_name(site.model)[:24], finished / count, finished, sender.failed, len(sender.in_flight)
                )
        if sender.failed:
            server.confirm_alive()
    progress.say(f"{site.model}: {sender.answered:,} rows answered, {sender.failed:,} failed")


def _count_and_longest(rows: Iterator[tuple[int, RowRequest]], spec: Batch, site: Site) -> tuple[int, int]:
    """Returns the number of rows, and an upper bound on the tokens of the longest one with its answer."""
    count = longest = 0
    context_tokens = site.context_tokens or _DEFAULT_CONTEXT_TOKENS
    for _, request in rows:
        count += 1
        if longest >= context_tokens:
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
                tokens = context_tokens  # The tokens of an image cannot be known from its URL.
        output = request.max_tokens or spec.max_tokens
        # Only a long prompt that may be the longest is tokenized, because a million prompts would take too long.
        if is_text and site.tokenizer and tokens > 4 * _TEMPLATE_TOKENS and tokens + output > longest:
            tokens = site.tokenizer.count_prompt(request.messages, spec.request_kind) or tokens
        longest = max(longest, tokens + output)
    return count, longest
