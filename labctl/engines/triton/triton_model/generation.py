"""Generates for many requests at once, on transformers' continuous batching."""

import itertools
import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

_DEFAULT_NEW_TOKENS = 128
_PAGE_TOKENS = 32


@dataclass
class _Generation:
    prompt: list[int]
    limit: int
    processors: Any
    # The source of randomness. None for greedy decoding.
    generator: Any
    stream: bool
    # `send` takes the outputs, and whether they are the last ones.
    send: Callable[[dict[str, Any], bool], None]
    fail: Callable[[str], None]
    is_cancelled: Callable[[], bool]
    banned: list[int] = field(default_factory=list)
    # Text is decoded from a little before the new tokens, as a token's spelling depends on the one before it.
    window: tuple[int, int] = (0, 0)


class _RowSampler(ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """Applies each request's own sampling, so that the batch's greedy choice is the sampled token.

    transformers' processors for a batch know no repetition penalty or seed, and sort the vocabulary of greedy
    requests too. This one applies its ordinary processors, row by row.
    """

    supported_kwargs: dict[str, type] = {}  # noqa: RUF012
    ignored_kwargs = ()

    def __init__(self, requests: Mapping[str, _Generation]) -> None:
        self._requests, self._states = requests, list[Any]()

    def fill_defaults(self, int32_tensor: Any) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Any:
        self._states = [each.state for each in requests_with_new_token]
        return torch.zeros(len(self._states), dtype=torch.int32)

    def __call__(self, scores: Any, tensor_arg: Any) -> Any:
        scores = scores.float()
        for row, state in enumerate(self._states):
            if not (request := self._requests.get(state.request_id)):
                continue
            if request.banned:
                scores[row, request.banned] = -math.inf
            if request.processors:
                seen = torch.tensor([state.initial_tokens + state.generated_tokens], device=scores.device)
                scores[row] = request.processors(seen.clamp(min=0), scores[row : row + 1])[0]
            if request.generator:  # Gumbel's trick. Unlike multinomial, no value makes it raise for the whole batch.
                scores[row] -= torch.empty_like(scores[row]).exponential_(generator=request.generator).log()
        return scores


class Generator:
    def __init__(self, model: Any, tokenizer: Any, parameters: Mapping[str, str], on_death: Callable[[], None]) -> None:
        self._model, self._tokenizer, self._on_death = model, tokenizer, on_death
        self._context = int(parameters.get("max_model_len") or model.config.get_text_config().max_position_embeddings)
        ends = model.generation_config.eos_token_id
        self._ends = sorted({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})
        self._requests: dict[str, _Generation] = {}
        self._numbers = itertools.count()
        slots = int(parameters.get("max_num_seqs") or 8)
        batching = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=None if model.device.type == "cuda" else 2 * slots * (self._context // _PAGE_TOKENS + 2),
            max_batch_tokens=int(parameters.get("max_num_batched_tokens") or 2048),
            max_requests_per_batch=slots,
            # The sampler is Python, and must see each step's own requests.
            use_cuda_graph=False,
            use_async_batching=False,
            auto_switch_to_flash=False,
        )
        model._get_logits_processor = lambda _: transformers.LogitsProcessorList([_RowSampler(self._requests)])
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=self._ends or -1)
        self._manager = model.init_continuous_batching(greedy, continuous_batching_config=batching)
        self._manager.logit_processor.tensors_required = 1
        self._manager.start()
        self._stopping = False
        threading.Thread(target=self._deliver, daemon=True).start()

    def submit(self, given: Mapping[str, Any], **replies: Any) -> None:
        """Raises ValueError for a bad request, which then never joins the batch."""
        prompt = self._encoded(given["text_input"])
        longest = given.get("max_length", self._context)
        limit = given.get("max_new_tokens", longest - len(prompt) if "max_length" in given else _DEFAULT_NEW_TOKENS)
        if "max_new_tokens" not in given:
            limit = min(limit, self._context - len(prompt))
        if (limit := min(limit, longest - len(prompt)) if "max_length" in given else limit) < 1:
            raise ValueError(
                f"no room for an answer: the prompt has {len(prompt)} tokens; see max_new_tokens, max_length"
            )
        if len(prompt) + limit > self._context:
            raise ValueError(f"{len(prompt)} tokens and {limit} new ones are over the context of {self._context}")
        processors, generator = self._sampling(given)
        request = _Generation(prompt, limit, processors, generator, given.get("stream", False), **replies)
        request.banned = self._ends if given.get("ignore_eos") else []
        self._requests[name := str(next(self._numbers))] = request
        if not self._manager.add_request(prompt, name, max_new_tokens=limit, streaming=True):
            raise RuntimeError("the model has stopped")

    def stop(self) -> None:
        self._stopping = True
        self._manager.stop(hard_stop=True)

    def _encoded(self, text: str) -> list[int]:
        try:
            messages = json.loads(text) if text.lstrip().startswith("[") else None
        except (ValueError, RecursionError):
            messages = None
        if chat := bool(messages and all(isinstance(each, dict) and "role" in each for each in messages)):
            try:
                text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            except Exception as error:  # A template may raise anything.
                raise ValueError(f"the chat template cannot be applied: {error}") from error
        if not text or not (tokens := self._tokenizer(text, add_special_tokens=not chat)["input_ids"]):
            raise ValueError("text_input is empty")
        return list(tokens)

    def _sampling(self, given: Mapping[str, Any]) -> tuple[Any, Any]:
        temperature, top_k, top_p = given.get("temperature", 1.0), given.get("top_k", 0), given.get("top_p", 1.0)
        penalty = given.get("repetition_penalty", 1.0)
        if not (0 <= temperature <= 100 and top_k >= 0 and 0 < top_p <= 1 and 0 < penalty <= 100):
            raise ValueError(
                "a sampling parameter is out of range; "
                "needed: 0 <= temperature <= 100, top_k >= 0, 0 < top_p <= 1, 0 < repetition_penalty <= 100"
            )
        processors = transformers.LogitsProcessorList()
        processors += [transformers.RepetitionPenaltyLogitsProcessor(float(penalty))] if penalty != 1 else []
        if temperature < 1e-4 or not given.get("do_sample", "temperature" in given):
            return processors, None
        processors += [transformers.TemperatureLogitsWarper(float(temperature))]
        processors += [transformers.TopKLogitsWarper(int(top_k))] if top_k else []
        processors += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
        generator = torch.Generator(self._model.device)
        generator.manual_seed(given["seed"]) if "seed" in given else generator.seed()
        return processors, generator

    def _deliver(self) -> None:
        while not self._stopping:
            if not (output := self._manager.get_result(timeout=0.5)):
                if not (self._manager.is_running() or self._stopping):
                    self._on_death()
                    return
            elif request := self._requests.get(output.request_id):
                if request.is_cancelled() or output.error:
                    self._manager.cancel_request(output.request_id)
                    request.fail(output.error or "cancelled")
                elif not self._advance(request, list(output.generated_tokens), output.is_finished()):
                    continue
                del self._requests[output.request_id]

    def _advance(self, request: _Generation, tokens: list[int], finished: bool) -> bool:
        """Sends the new text. Returns whether the request has finished."""
        if not (request.stream or finished):
            return False
        # The prompt's last token tells whether the first new one begins a word.
        sequence, (begin, sent) = request.prompt[-1:] + tokens, request.window
        old, new = (self._tokenizer.decode(sequence[begin:end], skip_special_tokens=True) for end in (sent + 1, None))
        if finished:
            reason = "stop" if tokens and tokens[-1] in self._ends else "length"
            counts = {"input_tokens": len(request.prompt), "output_tokens": len(tokens), "finish_reason": reason}
            request.send({"text_output": new[len(old) :], **counts}, True)
        elif len(new) > len(old) and not new.endswith("\ufffd"):  # A token may end inside a character.
            request.window = sent, len(tokens)
            request.send({"text_output": new[len(old) :]}, False)
        return finished
