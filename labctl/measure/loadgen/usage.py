"""The token counts in a response's `usage`, under the names that the various servers use."""

from msgspec import Struct


class _TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    # Other servers' names for those details: SGLang, Together, DeepSeek, Mistral and gateways to Anthropic.
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    num_cached_tokens: int | None = None
    cache_read_input_tokens: int | None = None

    @property
    def cached(self) -> int | None:
        """The input tokens that came from the prefix cache, or None if the server does not say."""
        counts = (
            self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None,
            self.cached_tokens,
            self.prompt_cache_hit_tokens,
            self.num_cached_tokens,
            self.cache_read_input_tokens,
        )
        return max((count for count in counts if count is not None), default=None)

    @property
    def reasoning(self) -> int | None:
        details = self.completion_tokens_details
        return (details.reasoning_tokens if details else None) or self.reasoning_tokens or None

    @property
    def surplus(self) -> int:
        """How far the total is above the sum of the prompt and the completion."""
        if not (self.total_tokens and self.prompt_tokens):
            return 0
        return self.total_tokens - self.prompt_tokens - (self.completion_tokens or 0)

    def extra_reasoning(self, reasoning_was_streamed: bool) -> int:
        """Reasoning tokens that `completion_tokens` leaves out. OpenAI includes them there; xAI and Google do not."""
        if not self.reasoning:
            return max(0, self.surplus) if reasoning_was_streamed else 0
        is_separate = self.surplus == self.reasoning or (
            not self.total_tokens and self.reasoning > (self.completion_tokens or 0)
        )
        return self.reasoning if is_separate else 0
