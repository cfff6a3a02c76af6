"""An OpenAI-compatible server whose next token is a known function of its context."""

import json
import math
import random

from tests.standins.threaded import Quiet, Threaded


class LanguageModel(Threaded):
    """In a share `differs` of all contexts, its two likeliest tokens swap places. `answer` replies to a whole chat."""

    def __init__(self, differs=0.0, logprobs=True, completions=True, token=None, count=len, answer=str):
        super().__init__(_Handler)
        self.differs, self.logprobs, self.completions = differs, logprobs, completions
        self.token, self.count, self.answer = token, count, answer
        self.bodies = []

    def ranked(self, context):
        chance = random.Random(context)
        first, second = (f" w{number}" for number in chance.sample(range(1000), 2))
        if chance.random() < self.differs:
            first, second = second, first
        return {self.token() if self.token else first: math.log(0.6), second: math.log(0.3)}


class _Handler(Quiet):
    def do_GET(self):
        self._send(404, {})

    def do_POST(self):
        model = self.server
        model.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        is_chat = "messages" in body
        if not (is_chat or model.completions):
            return self._send(404, {"error": "no such route"})
        if body.get("logprobs") and not model.logprobs:
            return self._send(400, {"error": "logprobs are not supported"})
        context = body["messages"][-1]["content"] if is_chat else body["prompt"]
        ranked = model.ranked(context)
        text = next(iter(ranked)) if body["max_tokens"] == 1 else model.answer(context)
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        if body.get("logprobs"):
            listed = [{"token": token, "logprob": logprob} for token, logprob in ranked.items()]
            choice["logprobs"] = {"content": [{"top_logprobs": listed}]} if is_chat else {"top_logprobs": [ranked]}
        return self._send(200, {"choices": [choice], "usage": {"prompt_tokens": model.count(context)}})

    def _send(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())
