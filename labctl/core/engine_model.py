"""What the simulator knows about an engine: how long a step takes, and the limits of its scheduler.

A run stores these in its manifest, so a field may be added, with a default, but never renamed or removed.
"""

from msgspec import Struct

# Pairs of a count and seconds, by rising count. It is linear between them, and beyond the last two.
Curve = list[tuple[int, float]]


class StepTime(Struct, kw_only=True, frozen=True):
    """One step of the engine takes the sum of these parts."""

    # By all the tokens in the step, prompt and decode. It includes the fixed cost of a step.
    tokens_s: Curve
    # By the number of requests that decode in the step.
    decoding_s: Curve = []
    # Added to a step that has any prompt tokens.
    prefill_s: float = 0
    # For each token in the contexts of the decoding requests.
    context_token_s: float = 0
    # The share of that time which a step with prompt tokens saves, because it reads the contexts while it computes.
    context_overlap: float = 0
    # For each pair of a prompt token in the step and a token before it.
    attention_s: float = 0


class EngineModel(Struct, kw_only=True, frozen=True):
    """One replica. A limit that is None is not known, and is then never reached."""

    step: StepTime
    max_num_batched_tokens: int
    max_num_seqs: int | None = None
    # The size of the KV cache.
    cache_tokens: int | None = None
    prefix_caching: bool = True
    # The latency outside the engine's steps, such as HTTP and tokenising: for each request, and for each input token.
    request_s: float = 0
    input_token_s: float = 0
    # Whether it plans the next step while one runs, as vLLM does. A new request then waits one step longer.
    schedules_ahead: bool = True
    # False for a plain queue, whose `max_num_seqs` slots each serve one request at a fixed pace.
    batches: bool = True


class Coverage(Struct, kw_only=True):
    """The load that a model was fitted to. Beyond it, the model extrapolates."""

    shortest_input: int
    longest_input: int
    # The most requests that ran at once, and the most tokens that their contexts held together.
    running: int
    context_tokens: int


class FitCheck(Struct, kw_only=True):
    """How well a model predicted requests that it was not fitted to. An error is predicted / measured - 1."""

    requests: int
    # Of the means.
    ttft_error: float
    tpot_error: float
    # The error of the model's times: it gives the measured latencies if they are all divided by 1 + this.
    step_error: float
    # After that correction: the median error of a single request's end-to-end latency, without its sign.
    request_error: float
    # After that correction: the error of the mean TTFT.
    corrected_ttft_error: float


class Calibration(Struct, kw_only=True):
    """A model that was fitted to measurements. Whatever it gives is a prediction."""

    model: EngineModel
    # Other step times that fit the measurements about as well. Their spread is the uncertainty of the fit.
    alternatives: list[StepTime] = []
    covered: Coverage
    check: FitCheck | None = None
    # Why the model does not describe the server. It is then used for no prediction.
    problem: str | None = None
    # How long the server was under load for it.
    seconds: float = 0
