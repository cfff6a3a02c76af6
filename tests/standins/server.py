"""An OpenAI-compatible server whose timings are known, and which can misbehave as real ones do.

It runs as a process of its own, and logs when the kernel received each request and when it wrote the
first token: the truth that a client's figures are compared with. A word is a token.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import json
import math
import resource
import selectors
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from collections import deque

import httptools

TEMPLATE_TOKENS = 7
DONE = b"data: [DONE]\n\n"


@dataclasses.dataclass
class Config:
    ttft_s: float = 0.05
    gap_s: float = 0.005
    # Further requests queue, first come first served.
    slots: int | None = None
    address: str = "127.0.0.1"
    model: str = "m"
    context: int = 32768
    list_models: bool = True
    usage: bool = True
    api_key: str | None = None
    refuses: tuple[str, ...] = ()
    # The first requests are slow, as while an engine compiles.
    cold_requests: int = 0
    reasoning_tokens: int = 0
    tokens_per_chunk: int = 1
    chunks_per_write: int = 1
    stops_after: int | None = None
    # From this token on it writes only special ones, which vLLM by default sends as no text.
    special_from: int = 1 << 30
    extra_input_tokens: int = 0
    prefix_cache: bool = False
    # Whether the field `cache_salt` divides the cache, and whether hits are in the usage or show only in the TTFT.
    takes_salt: bool = False
    reports_hits: bool = True
    # The API's routes are under this path.
    base: str = "/v1"
    # A lower max_tokens is refused, as by some reasoning models.
    least_max_tokens: int = 1
    # Whether a refusal names the field that it is for.
    names_refused: bool = True
    # The server does nothing for the second of these many seconds, once in every first.
    stalls: tuple[float, float] | None = None
    # From this many seconds after its first request on, everything takes the second number times as long.
    slows: tuple[float, float] = (0, 1)
    # Further requests in one second get HTTP 429.
    most_per_s: int | None = None
    # Closes this long after each answer, though it advertised keep-alive.
    closes_after_s: float | None = None
    ends_response: bool = True
    # Every `fault_every`-th request, not counting one-token trials, meets `fault`.
    fault: str | None = None
    fault_every: int = 1
    keep_bodies: bool = True
    # Whether its metrics have the names of SGLang's, and not those of vLLM's.
    as_sglang: bool = False
    # The length of an embedding. A request for embeddings or a ranking takes `ttft_s`, and `gap_s` for each text.
    dimensions: int = 8
    image_tokens: int = 0
    # The deltas of each answer's first chunks, in place of words. The answers take turns.
    answers: tuple[list[dict], ...] = ()
    finish_reason: str = "length"
    # It claims to accept this share of the tokens that it proposed by speculation.
    acceptance_rate: float | None = None


@functools.cache
def vector(dimensions):
    return json.dumps([math.sin(index) / 30 for index in range(1, dimensions + 1)], separators=(",", ":"))


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(document):
    return b"data: %b\n\n" % json.dumps(document, separators=(",", ":")).encode()


class Peer:
    def __init__(self, server, connection):
        self.server, self.socket = server, connection
        self.parser = httptools.HttpRequestParser(self)
        self.deaf = False
        self.received_s = None

    def on_message_begin(self):
        self.url, self.headers, self.body = b"", {}, b""

    def on_url(self, url):
        self.url += url

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_headers_complete(self):
        if "expect" in self.headers:
            self.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        if not self.deaf:
            self.server.step(self.server.route(self))

    def reply(self, status, document):
        body = document.encode() if isinstance(document, str) else json.dumps(document).encode()
        kind = b"application/json" if body.startswith(b"{") else b"text/plain"
        head = b"HTTP/1.1 %d X\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n" % (status, kind, len(body))
        self.socket.sendall(head + body)

    def close(self):
        if self.socket.fileno() >= 0:
            self.server.selector.unregister(self.socket)
            self.socket.close()


class Server:
    """Each request is a generator that yields when to resume it, or None to wait for a slot."""

    def __init__(self, config):
        self.config = config
        self.selector = selectors.DefaultSelector()
        self.timers, self.order = [], itertools.count()
        self.waiting, self.running, self.most_running = deque(), 0, 0
        self.log, self.cache = [], set()
        self.cache_queries = self.cache_hits = self.served = 0

    def serve(self, listener):
        listener.setblocking(False)
        self.selector.register(listener, selectors.EVENT_READ)
        while True:
            wait_s = self.timers[0][0] - time.time() if self.timers else 1
            if 0 < wait_s < 0.0015:  # The selector rounds up to a millisecond.
                time.sleep(min(wait_s, 0.0002))
            for key, _ in self.selector.select(wait_s - 0.0015):
                if key.data == "parent":
                    return
                self.read(key.data) if key.data else self.accept(listener)
            now_s = time.time()
            if self.config.stalls and now_s % self.config.stalls[0] < self.config.stalls[1]:
                time.sleep(0.01)
                continue
            for _ in range(256):
                if not self.timers or self.timers[0][0] > now_s:
                    break
                self.step(heapq.heappop(self.timers)[2])

    def accept(self, listener):
        with contextlib.suppress(BlockingIOError):
            while True:
                connection = listener.accept()[0]
                connection.setblocking(True)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.selector.register(connection, selectors.EVENT_READ, Peer(self, connection))

    def read(self, peer):
        try:
            data, stamps, _, _ = peer.socket.recvmsg(1 << 16, 64)
            seconds, nanoseconds = struct.unpack("ll", stamps[0][2]) if stamps else (time.time(), 0)
            peer.received_s = seconds + nanoseconds / 1e9
            peer.parser.feed_data(data)
        except (OSError, httptools.HttpParserError):
            data = b""
        if not data:
            peer.close()

    def step(self, task):
        try:
            due_s = next(task)
        except (StopIteration, OSError):
            return
        if due_s is None:
            self.waiting.append(task)
        else:
            heapq.heappush(self.timers, (due_s, next(self.order), task))

    def route(self, peer):
        config, path = self.config, peer.url.decode().partition("?")[0]
        if path == "/log":
            peer.reply(200, {"requests": self.log, "most_running": self.most_running})
        elif config.api_key and peer.headers.get("authorization") != f"Bearer {config.api_key}":
            peer.reply(401, {"error": {"message": f"Incorrect key: {peer.headers.get('authorization')}"}})
        elif path == f"{config.base}/models" and config.list_models:
            peer.reply(200, {"data": [{"id": config.model, "owned_by": "vllm", "max_model_len": config.context}]})
        elif path in ("/health", "/version"):
            peer.reply(200, {"version": "stand-in"})
        elif path == "/metrics" and config.as_sglang:
            peer.reply(200, f"sglang:num_running_reqs {self.running}\n")
        elif path == "/metrics":
            readings = {
                "num_requests_running": self.running,
                "num_requests_waiting": len(self.waiting),
                "kv_cache_usage_perc": self.running / (config.slots or 100_000),
                "prefix_cache_queries_total": self.cache_queries,
                "prefix_cache_hits_total": self.cache_hits,
            }
            if config.acceptance_rate is not None:
                readings["spec_decode_num_draft_tokens_total"] = 100 * self.served
                readings["spec_decode_num_accepted_tokens_total"] = 100 * self.served * config.acceptance_rate
            peer.reply(200, "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in readings.items()))
        elif path in (f"{config.base}/chat/completions", f"{config.base}/completions"):
            yield from self.complete(peer, json.loads(peer.body))
        elif path in (f"{config.base}/embeddings", f"{config.base}/rerank"):
            yield from self.pool(peer, json.loads(peer.body))
        else:
            peer.reply(404, {"detail": "Not Found"})

    def complete(self, peer, body):
        config, chat = self.config, "messages" in body
        texts = [message["content"] for message in body["messages"]] if chat else [body["prompt"]]
        words = " ".join(text if isinstance(text, str) else text[0]["text"] for text in texts).split()
        asked = body.get("max_tokens") or body["max_completion_tokens"]
        entry = {"received_s": peer.received_s, "max_tokens": asked}
        if config.keep_bodies:
            entry |= {"body": body, "headers": peer.headers, "url": peer.url.decode(), "words": words}
        self.log.append(entry)
        self.served += asked > 1
        fault = config.fault if asked > 1 and self.served % config.fault_every == 0 else None
        input_tokens = len(words) + TEMPLATE_TOKENS * chat + config.extra_input_tokens * (asked > 1)
        input_tokens += config.image_tokens * sum(len(text) - 1 for text in texts if isinstance(text, list))
        if refused := [field for field in config.refuses if field in body]:
            if not config.names_refused:
                return peer.reply(400, {"error": {"message": "Invalid request."}})
            advice = "; use max_completion_tokens" * (refused[0] == "max_tokens")
            return peer.reply(422, {"detail": f"Unexpected fields in the request: {refused[0]}{advice}"})
        if asked < config.least_max_tokens:
            return peer.reply(400, {"error": {"message": "The output limit came before any message."}})
        if body["model"] != config.model:
            return peer.reply(404, {"error": {"message": f"The model `{body['model']}` does not exist."}})
        if input_tokens + asked > config.context:
            return peer.reply(400, {"error": {"message": f"Maximum context length is {config.context} tokens."}})
        if fault == "echo":
            return peer.reply(500, {"error": {"message": f"{peer.headers.get('cookie')} sent {body.get('api_key')}"}})
        if fault == "http_500" or config.fault == "always_500":
            return peer.reply(500, {"error": {"message": "out of \x1b[31mluck"}})
        if config.most_per_s and len(self.log) > config.most_per_s:
            accepted = [each for each in self.log[-3 * config.most_per_s : -1] if "limited" not in each]
            if sum(each["received_s"] > peer.received_s - 1 for each in accepted) >= config.most_per_s:
                entry["limited"] = True
                return peer.reply(429, {"error": {"message": "Rate limit reached."}})

        begin_s = yield from self.take_slot(peer)
        try:
            usage = {"prompt_tokens": input_tokens, "completion_tokens": min(asked, config.stops_after or asked)}
            entry["pace"] = config.slows[1] if begin_s > self.log[0]["received_s"] + config.slows[0] else 1
            ttft_s = entry["pace"] * config.ttft_s + 0.5 * (0 < self.served <= config.cold_requests)
            if config.prefix_cache:
                hits = self.cached(words, input_tokens, body.get("cache_salt") if config.takes_salt else None)
                if config.reports_hits:
                    usage["prompt_tokens_details"] = {"cached_tokens": hits}
                else:
                    ttft_s *= 1 - hits / input_tokens
            entry["usage"] = config.usage and body.get("stream_options", {}).get("include_usage")
            yield from self.stream(peer, entry, chat, usage, begin_s + ttft_s, fault, body)
        finally:
            self.free_slot()
        if config.closes_after_s is not None:
            peer.deaf = True
            yield time.time() + config.closes_after_s
            peer.close()
        return None

    def take_slot(self, peer):
        """Returns when the work on the request begins."""
        if self.running >= (self.config.slots or 1 << 30):
            yield None
            return time.time()
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        return peer.received_s

    def free_slot(self):
        if self.waiting:
            heapq.heappush(self.timers, (0, next(self.order), self.waiting.popleft()))
        else:
            self.running -= 1

    def pool(self, peer, body):
        """Embeddings or a ranking. Like BERT, it adds a token before the text and one after each of its parts."""
        config, texts = self.config, body.get("input") or body["documents"]
        added = len(body["query"].split()) + 3 if "query" in body else 2
        tokens = sum(min(len(text.split()) + added, config.stops_after or 1 << 30) for text in texts)
        self.log.append({"received_s": peer.received_s, "max_tokens": 0, "body": body if config.keep_bodies else None})
        begin_s = yield from self.take_slot(peer)
        try:
            yield begin_s + config.ttft_s + config.gap_s * len(texts)
            if "query" in body:
                name, item = "results", '"relevance_score":0.5'
            else:
                name, item = "data", f'"object":"embedding","embedding":{vector(config.dimensions)}'
            count = len(texts) - (config.fault == "one_missing" and len(texts) > 1)
            items = ",".join(f'{{"index":{index},{item}}}' for index in range(count))
            usage = f',"usage":{{"prompt_tokens":{tokens},"total_tokens":{tokens}}}' if config.usage else ""
            peer.reply(200, f'{{"object":"list","model":"{config.model}","{name}":[{items}]{usage}}}')
        finally:
            self.free_slot()

    def cached(self, words, input_tokens, salt):
        """Like vLLM's cache, it holds whole blocks."""
        prefixes = [hash((salt, *words[:end])) for end in range(4, len(words) + 1, 4)]
        hits = 4 * sum(prefix in self.cache for prefix in prefixes)
        self.cache.update(prefixes)
        self.cache_queries, self.cache_hits = self.cache_queries + input_tokens, self.cache_hits + hits
        return hits

    def stream(self, peer, entry, chat, usage, first_s, fault, body):
        config, send = self.config, peer.socket.sendall
        head = {"id": "chatcmpl-89c10d1d0b0035fe", "created": 1798909914, "model": config.model}
        head["object"] = "chat.completion.chunk" if chat else "text_completion"

        def chunk(text, finish=None, field="content", **more):
            said = {"delta": {field: text, **more}} if chat else {"text": text}
            choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish, "token_ids": None}
            return chunked(event(head | {"choices": [choice]}))

        send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        if fault == "empty":
            return send(chunked(b""))
        if config.reasoning_tokens or config.keep_bodies:
            send(chunk("", role="assistant"))
        count, step, held = usage["completion_tokens"], config.tokens_per_chunk, []
        whole = chunk(" word" * step)
        deltas = list(config.answers[self.served % len(config.answers)]) if config.answers else None
        for token in range(0, count, step):
            yield first_s + token * config.gap_s * entry["pace"]
            if fault and token:
                if fault == "error_event":
                    return send(chunked(event({"error": {"message": "CUDA out of memory"}})) + chunked(b""))
                if fault == "cut":
                    return peer.close()
                while fault == "trickle":
                    send(whole)
                    yield time.time() + 0.05
                yield time.time() + 3600
            if token >= config.special_from:
                whole = chunk("" if body.get("skip_special_tokens", True) else "<|end|>")
            if deltas is not None:
                whole = chunk(None, **deltas.pop(0)) if deltas else chunk(" ")
            thinking = token < config.reasoning_tokens
            held.append(chunk(" hmm", field="reasoning_content") if thinking else whole)
            if len(held) >= config.chunks_per_write or token + step >= count:
                entry["last_s"] = time.time()
                entry.setdefault("first_s", entry["last_s"])
                send(b"".join(held))
                held.clear()
        usage["total_tokens"] = usage["prompt_tokens"] + count
        counts = chunked(event(head | {"choices": [], "usage": usage})) if entry["usage"] else b""
        return send(chunk("", config.finish_reason) + counts + chunked(DONE) + chunked(b"") * config.ends_response)


class Running:
    """The server in a process of its own, on loopback. It ends with the process that started it."""

    def __init__(self, **config):
        command = [sys.executable, __file__, json.dumps(config)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())
        self.url = f"http://{Config(**config).address}:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()

    def log(self):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/log") as page:
            return json.load(page)

    def requests(self):
        """All but the one-token trials."""
        return [entry for entry in self.log()["requests"] if entry["max_tokens"] > 1]


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if hard == resource.RLIM_INFINITY else hard, hard))
    config = Config(**json.loads(sys.argv[1]))
    listener = socket.create_server((config.address, 0), backlog=65535)
    if sys.platform == "linux":
        listener.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS, which its connections inherit.
    print(listener.getsockname()[1], flush=True)
    server = Server(config)
    server.selector.register(sys.stdin, selectors.EVENT_READ, "parent")
    server.serve(listener)


if __name__ == "__main__":
    main()
