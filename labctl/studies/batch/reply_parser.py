"""Turns a complete response into what a batch stores: the text of the cell, and how the answer ended."""

import json

from labctl.core.structured_output import join_tool_calls
from labctl.measure.loadgen.response import Response
from labctl.studies.batch.answer_store import Reply

# OpenAI's values of finish_reason, and those that TGI, Together and gateways to Anthropic use for the same.
_NORMAL_ENDINGS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence", "tool_use")
_TOKEN_LIMIT_ENDINGS = ("length", "max_tokens", "model_length")


def parse_reply(row: int, answer: Response, max_tokens: int) -> Reply:
    text, calls, usage = answer.content.decode(), join_tool_calls(answer.tool_calls), answer.usage
    reply = Reply(row, text, tool_call=bool(calls))
    if usage:
        reply.input_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
    if calls:
        reply.text = json.dumps(({"content": text} if text.strip() else {}) | {"tool_calls": calls}, ensure_ascii=False)
    ending = (answer.finish_reason or "").lower()
    reply.cut = ending in _TOKEN_LIMIT_ENDINGS or (not ending and (reply.output_tokens or 0) >= max_tokens)
    blank, reasoned = not reply.text.strip(), bool(answer.reasoning or (usage and usage.reasoning))
    if blank and reasoned:
        advice = f"it used all {max_tokens} tokens; raise --max-tokens" if reply.cut else "it then stopped"
        reply.warning = f"reasoning_only: the model gave only reasoning, and {advice}"
    elif ending == "content_filter":
        reply.warning = "content_filter: the server's content filter stopped the answer"
    elif answer.refused or ending == "refusal":
        reply.warning = "refusal: the model refused to answer"
    elif reply.cut:
        reply.warning = f"length: the answer was cut at the token limit; the request allowed {max_tokens}"
    elif ending and ending not in _NORMAL_ENDINGS:
        reply.warning = f"other: the server ended the answer with finish_reason {answer.finish_reason!r:.80}"
    elif any(isinstance(call["arguments"], str) for call in calls):
        reply.warning = "bad_tool_call: the arguments of a tool call are not a JSON object"
    if blank and reply.warning:
        reply.text, reply.error, reply.warning, reply.cut, reply.withheld = "", reply.warning, None, False, True
    elif blank:  # An empty answer can be correct, so this is not a failure.
        reply.warning = "empty: the model ended its answer without any text"
    return reply
