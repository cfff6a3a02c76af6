"""One flat record for each request. Every figure is computed from these."""

from msgspec import Struct

# The cause of a failure in the load generator rather than in the server.
CLIENT_LIMIT = "client_limit"


class Record(Struct, array_like=True, gc=False, kw_only=True):
    """Times are seconds from the point's start."""

    conversation: int = 0
    turn: int = 0
    # When the request was due under a rate or a trace; when it was sent under a concurrency.
    start_s: float
    # The times of the first chunk with generated text, of the first chunk that is not reasoning, and of the last token.
    first_s: float | None = None
    first_answer_s: float | None = None
    last_s: float | None = None
    # When the answer ended, or the request failed.
    end_s: float
    # The gaps between chunks with generated text: seconds, packed as native float32.
    gaps_s: bytes = b""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # How many output tokens are reasoning, and how many came before `first_answer_s` without being streamed.
    reasoning_tokens: int | None = None
    hidden_tokens: int = 0
    # Errors in the server's usage: total minus input and output tokens, and output tokens minus `max_tokens`.
    unexplained_tokens: int = 0
    tokens_over_limit: int = 0
    # The size of the streamed text.
    text_bytes: int | None = None
    # Whether the request ended before the model had finished reasoning.
    reasoning_only: bool = False
    tokens_from: str | None = None
    asked_input_tokens: int | None = None
    asked_output_tokens: int | None = None
    repeated_prompt: bool = False
    http_status: int | None = None
    finish_reason: str | None = None
    # Why the request failed; None if it succeeded.
    cause: str | None = None
    message: str | None = None
    # How late the client sent the request, counted from when it was due or its concurrency slot became free.
    send_lag_s: float = 0.0
    # An upper limit on the delay that the client itself added to `first_s`.
    read_lag_s: float = 0.0
    resent: bool = False
    # For a request that generates nothing, such as one for embeddings: how many texts it holds.
    texts: int | None = None
    # How many of the input tokens are those of the images that labctl added.
    image_tokens: int | None = None
    # For a request with tools or a JSON schema: whether the answer has that form, and if not, why.
    answer_outcome: str | None = None
    # With speculative decoding, if the server says so in its answer: the tokens that were proposed and accepted.
    draft_tokens: int | None = None
    accepted_tokens: int | None = None

    def move_origin(self, origin_s: float) -> None:
        """Makes the record's times relative to `origin_s`."""
        for name in ("start_s", "first_s", "first_answer_s", "last_s", "end_s"):
            if (time_s := getattr(self, name)) is not None:
                setattr(self, name, time_s - origin_s)
