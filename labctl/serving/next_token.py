"""Asks a server which token it would write next. These classes send text, which any OpenAI-compatible server takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from labctl.core.messages import user
from labctl.serving.endpoint import Endpoint

# A context is text, or token ids for an API with `takes_token_ids`.
Context = str | Sequence[int]


class Prediction(NamedTuple):
    # The likeliest token: its text, or its id as text.
    token: str
    # The natural logarithms of the likeliest tokens' probabilities. Empty if the server gives none.
    logprobs: dict[str, float]
    # The length of the context, if the server was sent text and counted it.
    context_tokens: int | None = None


class NextTokenApi:
    """OpenAI's completions API."""

    takes_token_ids = False
    # Runs can be compared only if this is equal.
    method = "text"

    def path(self, endpoint: Endpoint) -> str:
        return endpoint.api_path("completions")

    def request(self, endpoint: Endpoint, context: Context, logprobs: int, slot: int) -> dict[str, Any]:
        """`logprobs` is how many to ask for. Requests that are in flight together have different `slot` numbers."""
        fields = {"model": endpoint.model, "prompt": context, "max_tokens": 1, "temperature": 0}
        return fields | ({"logprobs": logprobs} if logprobs else {})

    def parse(self, answer: Any) -> Prediction:
        choice = answer["choices"][0]
        given = choice.get("logprobs") or {}
        if given.get("content"):  # The format of the chat API, which llama.cpp uses for completions too.
            listed = [(each["token"], each["logprob"]) for each in given["content"][0].get("top_logprobs") or ()]
        else:
            listed = list(((given.get("top_logprobs") or [None])[0] or {}).items())
        # Parts of a character all have the same text. The likeliest of them is kept.
        logprobs = dict(sorted(((token, float(each)) for token, each in listed if each is not None), key=_logprob))
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        return Prediction(text or "", logprobs, (answer.get("usage") or {}).get("prompt_tokens"))


class BatchNextTokenApi(NextTokenApi, ABC):
    """For an engine that is much faster if all its slots advance in one step. Its `request` fills one slot's cache."""

    @abstractmethod
    def batch_request(self, contexts: Sequence[Context], logprobs: int) -> dict[str, Any]: ...

    @abstractmethod
    def parse_batch(self, answer: Any) -> list[Prediction]:
        """In the order of the contexts."""


class ChatNextTokenApi(NextTokenApi):
    """For a server without completions. A chat cannot continue an answer, so the model is asked to."""

    method = "chat"

    def path(self, endpoint: Endpoint) -> str:
        return endpoint.api_path("chat/completions")

    def request(self, endpoint: Endpoint, context: Context, logprobs: int, slot: int) -> dict[str, Any]:
        message = user(f"Continue this text from exactly where it stops. Write only the continuation.\n\n{context}")
        fields = {"model": endpoint.model, "messages": [message], "max_tokens": 1, "temperature": 0}
        return fields | ({"logprobs": True, "top_logprobs": logprobs} if logprobs else {})


def _logprob(entry: tuple[str, float]) -> float:
    return entry[1]
