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
    # The first and the last chunk with generated text.
    first_s: float | None = None
    last_s: float | None = None
    # When the answer ended, or the request failed.
    end_s: float
    # The gaps between chunks with generated text: seconds, packed as native float32.
    gaps_s: bytes = b""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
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
