"""The kinds of request that `--endpoint` chooses from. To add one, write a class and list it in `REQUEST_KINDS`.

A kind owns its route, its body, how its answer is parsed and which metrics apply. The defaults suit a kind that streams
generated text.
`labctl --help` imports this module, so it must import nothing heavy.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from labctl.core.errors import InputError
from labctl.core.messages import Message, is_text_part, plain_text, text_of_message, user


class RequestKind(ABC):
    # The value of --endpoint. It is stored with each run.
    name: str
    # The path that follows the API's base URL.
    route: str
    # The field of the request body that holds the prompt.
    prompt_field: str
    # For a kind that streams text: the value of --endpoint-type in genai-perf and AIPerf.
    tool_endpoint_type: str
    # Whether the server applies the model's chat template, whose tokens then count as input.
    uses_chat_template: bool
    # The latencies that it has, and that --slo can limit.
    latencies: tuple[str, ...] = ("ttft", "ttfat", "tpot", "e2e")
    # Whether a request's first message is a query, with which the model reads each of the other messages.
    has_query = False

    @property
    def streams_text(self) -> bool:
        """Whether the answer is a stream of generated text. If not, it is one JSON document with no output tokens."""
        return "ttft" in self.latencies

    def request_fields(self, messages: Sequence[Message], length_field: str, output_tokens: int) -> dict[str, Any]:
        """The fields of the body that differ between requests."""
        return {self.prompt_field: self.prompt(messages), length_field: output_tokens}

    def shared_fields(self, forces_length: bool) -> dict[str, Any]:
        """The fields of the body, besides the model, that are the same in every request."""
        fields = {"stream": True, "stream_options": {"include_usage": True}}
        # A model that is forced past its natural end may write only special tokens, which vLLM sends as empty text.
        return fields | {"skip_special_tokens": False} if forces_length else fields

    def model_inputs(self, messages: Sequence[Message]) -> list[str]:
        """The texts that the model reads separately, without any template."""
        return [plain_text(messages)]

    def parse_document(self, body: bytes | bytearray, texts: int) -> int | None:
        """For a kind that streams no text: checks the answer to a request with so many model inputs.

        Returns its input tokens if the server counts them. A ValueError makes the request fail.
        """
        raise NotImplementedError

    @abstractmethod
    def prompt(self, messages: Sequence[Message]) -> Any:
        """The value to send in `prompt_field`."""

    @abstractmethod
    def messages(self, prompt: Any) -> list[Message]:
        """The reverse of `prompt`, for a request that another tool recorded."""

    def check_prompt(  # noqa: B027 (by default a kind can carry any prompt)
        self, messages: Sequence[Message], fields: Mapping[str, Any] | None, where: str
    ) -> None:
        """Raises InputError if this kind of request cannot carry all of a prompt from the user's file."""


class ChatKind(RequestKind):
    name = "chat"
    route = "chat/completions"
    prompt_field = "messages"
    tool_endpoint_type = "chat"
    uses_chat_template = True

    def prompt(self, messages: Sequence[Message]) -> Sequence[Message]:
        return messages

    def messages(self, prompt: Any) -> list[Message]:
        return list(prompt)


class CompletionsKind(RequestKind):
    name = "completions"
    route = "completions"
    prompt_field = "prompt"
    tool_endpoint_type = "completions"
    uses_chat_template = False

    def prompt(self, messages: Sequence[Message]) -> str:
        return plain_text(messages)

    def messages(self, prompt: Any) -> list[Message]:
        return [user(str(prompt))]

    def check_prompt(self, messages: Sequence[Message], fields: Mapping[str, Any] | None, where: str) -> None:
        content = messages[0]["content"]
        if len(messages) > 1:
            raise InputError(f"{where} has several messages, which needs --endpoint chat")
        if isinstance(content, list) and not all(map(is_text_part, content)):
            raise InputError(f"{where} has content that is not text, which needs --endpoint chat")
        if fields and fields.keys() & {"tools", "functions"}:
            raise InputError(f"{where} has tools, which needs --endpoint chat")


class PoolingKind(RequestKind):
    """The model reads a batch of texts, one in each message, and generates nothing."""

    uses_chat_template = False
    latencies = ("e2e",)

    def shared_fields(self, forces_length: bool) -> dict[str, Any]:
        return {}

    def messages(self, prompt: Any) -> list[Message]:
        return [user(str(text)) for text in (prompt if isinstance(prompt, list) else [prompt])]

    def check_prompt(self, messages: Sequence[Message], fields: Mapping[str, Any] | None, where: str) -> None:
        REQUEST_KINDS["completions"].check_prompt(messages, fields, where)


class EmbeddingsKind(PoolingKind):
    name = route = "embeddings"
    prompt_field = "input"

    def prompt(self, messages: Sequence[Message]) -> list[str]:
        return list(map(text_of_message, messages))

    def model_inputs(self, messages: Sequence[Message]) -> list[str]:
        return self.prompt(messages)

    def request_fields(self, messages: Sequence[Message], length_field: str, output_tokens: int) -> dict[str, Any]:
        return {"input": self.prompt(messages)}

    def parse_document(self, body: bytes | bytearray, texts: int) -> int | None:
        from labctl.core.pooled_answers import check_embeddings

        return check_embeddings(body, texts)


class RerankKind(PoolingKind):
    """The API of Jina and Cohere, which vLLM, SGLang and llama.cpp also serve."""

    name = route = "rerank"
    prompt_field = "documents"
    has_query = True

    def prompt(self, messages: Sequence[Message]) -> list[str]:
        """A single message is both the query and the document."""
        return list(map(text_of_message, messages[1:] or messages))

    def model_inputs(self, messages: Sequence[Message]) -> list[str]:
        query, *documents = map(text_of_message, messages)
        return [f"{query} {document}" for document in documents] or [query]

    def request_fields(self, messages: Sequence[Message], length_field: str, output_tokens: int) -> dict[str, Any]:
        documents = self.prompt(messages)
        return {"query": text_of_message(messages[0]), "documents": documents, "top_n": len(documents)}

    def parse_document(self, body: bytes | bytearray, texts: int) -> int | None:
        from labctl.core.pooled_answers import check_ranking

        return check_ranking(body, texts)


REQUEST_KINDS: dict[str, RequestKind] = {
    "chat": ChatKind(),
    "completions": CompletionsKind(),
    "embeddings": EmbeddingsKind(),
    "rerank": RerankKind(),
}
DEFAULT_KIND = REQUEST_KINDS["chat"]


def text_kinds() -> list[RequestKind]:
    """The kinds whose answer is generated text. Only those are read from the results of other tools."""
    return [kind for kind in REQUEST_KINDS.values() if kind.streams_text]


def kind_of_body(body: Mapping[str, Any]) -> RequestKind:
    """The kind of a recorded request. Raises ValueError if the body has no prompt."""
    for kind in text_kinds():
        if body.get(kind.prompt_field) is not None:
            return kind
    raise ValueError("a request has no prompt")


def kind_named_in(label: str) -> RequestKind:
    """The kind that another tool means by a label such as `openai-chat`. Labels such as `vllm` mean completions."""
    return next((kind for kind in text_kinds() if kind.name in label), REQUEST_KINDS["completions"])


def without_route(path: str) -> str:
    """Removes the route of any kind from the end of a URL's path."""
    return min((path.removesuffix(f"/{kind.route}") for kind in REQUEST_KINDS.values()), key=len)
