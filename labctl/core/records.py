"""One flat record for each request. Every figure is computed from these."""

from msgspec import Struct

# The cause of a failure that is the load generator's, not the server's.
CLIENT_LIMIT = "client_limit"


class Record(Struct, array_like=True, gc=False, kw_only=True):
    """Times are seconds from the point's start."""

    conversation: int = 0
    turn: int = 0
    # When the request was due under a rate or a trace; when it was sent under a concurrency.
    start_s: float
    # The first chunk with generated text, the first that is not reasoning, and when the last token was generated.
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
    # Of the output tokens: those that are reasoning, and those that came before `first_answer_s` without being timed.
    reasoning_tokens: int | None = None
    hidden_tokens: int = 0
    # What is wrong with the server's usage: its total less the input and output, and its output less `max_tokens`.
    unexplained_tokens: int = 0
    tokens_over_limit: int = 0
    # The size of the streamed text.
    text_bytes: int | None = None
    # Whether it ended before the model had finished reasoning.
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
    # How long after the request was due, or its slot fell free, the client began to send it.
    send_lag_s: float = 0.0
    # The most by which the client's own delays can have made `first_s` late.
    read_lag_s: float = 0.0
    resent: bool = False

    def move_origin(self, origin_s: float) -> None:
        """Counts the record's times from `origin_s` on."""
        for name in ("start_s", "first_s", "first_answer_s", "last_s", "end_s"):
            if (time_s := getattr(self, name)) is not None:
                setattr(self, name, time_s - origin_s)
