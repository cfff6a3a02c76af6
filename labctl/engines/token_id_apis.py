"""How each engine gives its next token for a context of token ids.

Ids mean the same in every engine, while each writes the text of a token in its own way. The repetition penalty is
turned off where a model's generation config may set it, because it would change the likeliest token.
"""

from collections.abc import Sequence
from typing import Any

from labctl.serving.endpoint import Endpoint
from labctl.serving.next_token import BatchNextTokenApi, Context, NextTokenApi, Prediction


class _TokenIdApi(NextTokenApi):
    takes_token_ids = True
    method = "token ids"


class LlamaCppTokenApi(_TokenIdApi, BatchNextTokenApi):
    """On a CPU it computes a step of 32 tokens or more with BLAS, which is up to six times faster for each token."""

    def path(self, endpoint: Endpoint) -> str:
        return "/completion"

    def request(self, endpoint: Endpoint, context: Context, logprobs: int, slot: int) -> dict[str, Any]:
        # Without the cached chat template, even a short prompt is long enough for BLAS.
        return self.batch_request([context], logprobs) | {"prompt": context, "id_slot": slot, "cache_prompt": False}

    def batch_request(self, contexts: Sequence[Context], logprobs: int) -> dict[str, Any]:
        """Each context, in turn, takes the free slot whose cache is most like it."""
        fields = {"prompt": contexts, "n_predict": 1, "n_probs": max(1, logprobs), "temperature": 0}
        # If it writes only a part of a character, it fails or leaves out the probabilities. So it is made to write a
        # letter. The probabilities that it lists are those from before this bias.
        return fields | {"logit_bias": [["a", 1000]], "response_fields": ["index", "completion_probabilities"]}

    def parse_batch(self, answer: Any) -> list[Prediction]:
        answers = answer if isinstance(answer, list) else [answer]
        return [self.parse(each) for each in sorted(answers, key=lambda each: each["index"])]

    def parse(self, answer: Any) -> Prediction:
        logprobs = {str(each["id"]): each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
        return Prediction(max(logprobs, key=logprobs.__getitem__), logprobs)


class VllmTokenApi(_TokenIdApi):
    def request(self, endpoint: Endpoint, context: Context, logprobs: int, slot: int) -> dict[str, Any]:
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return super().request(endpoint, context, logprobs, slot) | as_ids | {"repetition_penalty": 1}

    def parse(self, answer: Any) -> Prediction:
        logprobs = {name.removeprefix("token_id:"): each for name, each in super().parse(answer).logprobs.items()}
        return Prediction(str(answer["choices"][0]["token_ids"][0]), logprobs)


class SglangTokenApi(_TokenIdApi):
    """Its own API, because its completions name the likeliest tokens by their text only."""

    def path(self, endpoint: Endpoint) -> str:
        return "/generate"

    def request(self, endpoint: Endpoint, context: Context, logprobs: int, slot: int) -> dict[str, Any]:
        sampling = {"max_new_tokens": 1, "temperature": 0, "repetition_penalty": 1, "no_stop_trim": True}
        fields = {"input_ids": context, "sampling_params": sampling}
        return {**fields, "return_logprob": bool(logprobs), "top_logprobs_num": logprobs}

    def parse(self, answer: Any) -> Prediction:
        listed = (answer["meta_info"].get("output_top_logprobs") or [None])[0] or ()
        logprobs = {str(token): float(logprob) for logprob, token, _ in listed if logprob is not None}
        return Prediction(str(answer["output_ids"][-1]), logprobs)
