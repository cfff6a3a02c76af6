"""A vLLM worker that answers with random words, and takes a known time for each step.

    step ms = STEP_MS + PREFILL_MS * prompt tokens + DECODE_MS * decoding sequences + CONTEXT_MS * context tokens

With ROOFLINE, the step takes the larger of two times, as on a real GPU: that of memory (the first and the last term)
and that of arithmetic (PREFILL_MS for every token). Decoding sequences are then padded to a multiple of 8.

Each setting is a variable that begins with SIMGPU_. With EOS_AFTER, the model stops by itself at that token.
LOG names a file that gets one JSON line for each step:

    start, end                  seconds on the monotonic clock
    prefill, decode, context    tokens
    new                         the id, prompt tokens and cached tokens of each request that begins
    tokens                      the requests that get a token, each with whether it is the end-of-sequence token
"""

import json
import os
import random
import time
from collections import deque
from pathlib import Path

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from simgpu import setting


class Pending(AsyncModelRunnerOutput):
    """Like a CUDA stream, the device works while the scheduler prepares the next step."""

    def __init__(self, output, end):
        self.output, self.end = output, end

    def get_output(self):
        time.sleep(max(0, self.end - time.monotonic()))
        return self.output

    def get_kv_connector_output(self):
        return None


class SimWorker(WorkerBase):
    def init_device(self):
        self.cost = [
            setting(name, default) / 1000
            for name, default in (("STEP_MS", 20), ("PREFILL_MS", 0.1), ("DECODE_MS", 0.2), ("CONTEXT_MS", 0))
        ]
        self.requests, self.pending, self.free_at = {}, deque(), 0.0
        self.pooling = self.model_config.runner_type == "pooling"
        self.scores = self.model_config.architecture.endswith("ForSequenceClassification")
        self.random = random.Random(0)
        self.roofline = setting("ROOFLINE", 0)
        self.eos_after = int(setting("EOS_AFTER", 0))
        path = os.environ.get("SIMGPU_LOG")
        self.log = Path(path).open("a", buffering=1) if path and self.rank == 0 else None  # noqa: SIM115

    def load_model(self, *, load_dummy_weights=False):
        """Answers are whole words of one token each, so they tokenise back to the same ids."""
        tokenizer = cached_tokenizer_from_config(self.model_config)
        texts = ((i, tokenizer.decode([i])) for i in range(300, 6000))
        self.words = [i for i, t in texts if t[:1] == " " and len(t) > 3 and t.isascii() and t[1:].isalpha()] or [1000]
        self.eos = tokenizer.eos_token_id

    def get_supported_tasks(self):
        if self.scores:
            return ("classify",)
        return ("embed",) if self.pooling else ("generate",)

    def get_kv_cache_spec(self):
        model, parallel = self.model_config, self.parallel_config
        if model.attn_type == "encoder_only":
            return {}
        spec = FullAttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(parallel),
            head_size=model.get_head_size(),
            dtype=torch.uint8 if self.cache_config.cache_dtype.startswith("fp8") else model.dtype,
        )
        return {f"model.layers.{n}.self_attn.attn": spec for n in range(*model.get_layers_start_end_indices(parallel))}

    def get_supported_kv_cache_layouts(self):
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return [layout.name for layout in KVCacheLayout]

    def determine_available_memory(self):
        usable = setting("MEMORY_GIB", 24) * self.cache_config.gpu_memory_utilization
        left = usable - setting("WEIGHTS_GIB", 16) / self.parallel_config.world_size
        return self.cache_config.kv_cache_memory_bytes or int(left * 2**30)

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def update_max_model_len(self, length):
        pass

    def reset_encoder_cache(self):
        pass

    def execute_dummy_batch(self):
        pass

    def take_draft_token_ids(self):
        return None

    def execute_model(self, plan):
        now = time.monotonic()
        for name in plan.finished_req_ids:
            self.requests.pop(name, None)
        if not plan.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        cached = plan.scheduled_cached_reqs
        done = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for name, count in zip(cached.req_ids, cached.num_output_tokens, strict=True):
            request = self.requests[name]
            request["length"] = request["prompt"] + count
        for new in plan.scheduled_new_reqs:  # Under the V2 runner's protocol, also those back from a preemption.
            done[new.req_id] = new.num_computed_tokens
            length = len(new.prefill_token_ids) if new.prefill_token_ids else new.prompt_len
            self.requests[new.req_id] = {"prompt": new.prompt_len, "length": length}
        names, tokens, prefill, decode, context = list(plan.num_scheduled_tokens), [], 0, 0, 0
        for name, count in plan.num_scheduled_tokens.items():
            request = self.requests[name]
            context += done[name] + count
            if count == 1 and done[name] >= request["prompt"]:
                decode += 1
            else:
                prefill += count
            if done[name] + count < request["length"]:
                tokens.append([])
            elif self.eos_after and done[name] + count - request["prompt"] + 1 >= self.eos_after:
                tokens.append([self.eos])
            else:
                tokens.append([self.random.choice(self.words)])
        start = max(now, self.free_at)
        self.free_at = start + self.step_s(prefill, decode, context)
        if self.log:
            step = {"start": start, "end": self.free_at, "prefill": prefill, "decode": decode, "context": context}
            step["new"] = [[n.req_id, n.prompt_len, n.num_computed_tokens] for n in plan.scheduled_new_reqs]
            step["tokens"] = {name: ids == [self.eos] for name, ids in zip(names, tokens, strict=True) if ids}
            self.log.write(json.dumps(step) + "\n")
        output = ModelRunnerOutput(names, {name: n for n, name in enumerate(names)})
        if self.pooling:
            size = 1 if self.scores else self.model_config.get_hidden_size()
            output.pooler_output = [torch.full((size,), size**-0.5) if last else None for last in tokens]
            return Pending(output, self.free_at)
        output.sampled_token_ids = tokens
        self.pending.append(Pending(output, self.free_at))
        return None

    def step_s(self, prefill, decode, context):
        fixed_s, token_s, sequence_s, context_s = self.cost
        if not self.roofline:
            return fixed_s + token_s * prefill + sequence_s * decode + context_s * context
        padded = decode if decode < 8 else -(-decode // 8) * 8
        return max(fixed_s + context_s * context, token_s * (prefill + padded)) + sequence_s * padded

    def sample_tokens(self, grammar_output):
        return self.pending.popleft()
