"""Sends the requests of a quality check. Nothing is timed, so plain threads and blocking requests are enough."""

import dataclasses
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import msgspec
import numpy as np

from labctl.core.errors import LabError
from labctl.core.progress import Progress
from labctl.serving.next_token import BatchNextTokenApi, Context, NextTokenApi, Prediction
from labctl.serving.server import Server
from labctl.studies.quality.sample import Passage
from labctl.workload.conversations import Prompt

# A request that may succeed later is tried again after each of these pauses.
_PAUSES_S = (0.5, 2, 8, 20)
_TEMPORARY_STATUSES = (408, 429, 502, 503, 504)
# vLLM gives at most 20 log-probabilities by default, and OpenAI's completions 5.
_LOGPROB_COUNTS = (20, 5, 0)

T = TypeVar("T")
R = TypeVar("R")


class RejectedError(LabError):
    """The server answered, but not with what was asked for."""


class QualityClient:
    def __init__(self, server: Server, streams: int, timeout_s: float, progress: Progress) -> None:
        headers = {"Content-Type": "application/json", **server.endpoint.headers}
        self._endpoint = dataclasses.replace(server.endpoint, headers=headers)
        self._server, self._streams, self._timeout_s, self._progress = server, streams, timeout_s, progress
        self._stopped = threading.Event()
        self.api, self.logprobs = NextTokenApi(), 0

    def choose_api(self, apis: Sequence[NextTokenApi], context: Context) -> None:
        """Takes the first API that works, with as many log-probabilities as the server accepts."""
        errors = []
        for self.api in apis:
            for self.logprobs in _LOGPROB_COUNTS:
                try:
                    self._predict(context, slot=0)
                    return
                except RejectedError as error:
                    errors.append(str(error))
        raise LabError(f"the server gives no next token: {'; '.join(dict.fromkeys(errors))}")

    def predict(self, passages: Sequence[Passage]) -> list[list[Prediction]]:
        """For each passage, the prediction at each of its positions."""
        if isinstance(self.api, BatchNextTokenApi):
            return self._predict_in_batches(self.api, passages)

        def one_by_one(passage: Passage, slot: int) -> list[Prediction]:
            return [self._predict(passage.context(position), slot) for position in range(len(passage.tokens))]

        return self.map("Scoring", one_by_one, passages)

    def _predict_in_batches(self, api: BatchNextTokenApi, passages: Sequence[Passage]) -> list[list[Prediction]]:
        """Each slot gets an equally long stretch of the positions, so that every batch but the last is full."""
        places = [(number, position) for number, each in enumerate(passages) for position in range(len(each.tokens))]
        stretches = np.array_split(np.arange(len(places)), self._streams)
        found: dict[tuple[int, int], Prediction] = {}
        for step in range(len(stretches[0])):
            self._progress.advance("Scoring", len(found) / len(places), len(found), 0, 0)
            due = [places[each[step]] for each in stretches if step < len(each)]
            contexts = {place: passages[place[0]].context(place[1]) for place in due}
            for slot, place in enumerate(due):
                if step == 0 or place[1] == 0:
                    self._predict(contexts[place], slot)
            # Two slots may hold parts of one text. The longer context must choose first, to keep its own.
            due.sort(key=lambda place: -place[1])
            request = api.batch_request([contexts[place] for place in due], self.logprobs)
            answers = self._post(api.path(self._endpoint), request, api.parse_batch, self._timeout_s * len(due))
            found.update(zip(due, answers, strict=True))
        return [[found[number, place] for place in range(len(each.tokens))] for number, each in enumerate(passages)]

    def _predict(self, context: Context, slot: int) -> Prediction:
        request = self.api.request(self._endpoint, context, self.logprobs, slot)
        return self._post(self.api.path(self._endpoint), request, self.api.parse, self._timeout_s)

    def answer(self, prompt: Prompt, output_tokens: int) -> tuple[str, bool]:
        """The likeliest answer without its reasoning, and whether it was cut at the limit."""

        def parse(answer: Any) -> tuple[str, bool]:
            choice = answer["choices"][0]
            text = choice["text"] if "text" in choice else choice["message"].get("content")
            return (text or "").rpartition("</think>")[2].strip(), choice.get("finish_reason") == "length"

        endpoint, limit = self._endpoint, prompt.output_tokens or output_tokens
        request = {**(prompt.fields or {}), "model": endpoint.model, "temperature": 0}
        request |= endpoint.api.request_fields(endpoint, prompt.messages, limit)
        # The answer is not streamed, so it gets another second for each token.
        return self._post(endpoint.path, request, parse, self._timeout_s + limit)

    def map(self, label: str, work: Callable[[T, int], R], items: Sequence[T]) -> list[R]:
        """Calls `work` with each item and a free slot, several at a time. The first error ends all of them."""
        free_slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self._streams):
            free_slots.put(slot)

        def in_a_slot(index: int) -> tuple[int, R]:
            slot = free_slots.get()
            try:
                return index, work(items[index], slot)
            finally:
                free_slots.put(slot)

        results: dict[int, R] = {}
        self._progress.advance(label, 0, 0, 0, 0)
        # Unlike an executor, this pool does not wait for requests in flight after Ctrl-C.
        with ThreadPool(self._streams) as pool:
            try:
                for index, result in pool.imap_unordered(in_a_slot, range(len(items))):
                    results[index] = result
                    in_flight = min(self._streams, len(items) - len(results))
                    self._progress.advance(label, len(results) / len(items), len(results), 0, in_flight)
            except BaseException:
                self._stopped.set()
                raise
        return [results[index] for index in range(len(items))]

    def _post(self, path: str, request: Mapping[str, Any], parse: Callable[[Any], R], timeout_s: float) -> R:
        endpoint, problem = self._endpoint, "the run was stopped"
        fields = {name: value for name, value in {**request, **endpoint.body}.items() if value is not None}
        for pause_s in (0, *_PAUSES_S):
            if self._stopped.wait(pause_s):
                break
            try:
                status, page = endpoint.fetch(path, timeout_s, msgspec.json.encode(fields))
            except OSError as error:
                self._server.check()
                problem = f"a request to {endpoint.origin} failed: {error}"
                continue
            if status == 200:
                try:
                    return parse(msgspec.json.decode(page))
                except (ValueError, LookupError, TypeError, AttributeError):
                    pass  # It is reported like an error status.
            problem = f"{path.partition('?')[0]} answered {status}: {endpoint.redact(page.decode(errors='replace'))}"
            if status not in _TEMPORARY_STATUSES:
                raise RejectedError(problem)
        raise LabError(problem)
