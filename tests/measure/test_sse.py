import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labctl.measure.loadgen.sse import StreamedResponse

CAPTURES = Path(__file__).parents[1] / "data" / "captures"
HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
PARIS = "The capital of France is Paris."
LANDMARKS = PARIS + " It is a city known for its historical landmarks"
CULTURE = ", cultural institutions, and cultural attractions. Paris is a major global city, and"
EXAMS = PARIS + "\nsystem\n\nuser\nI have a dataset of exam scores for 100 students,"

# The text, the chunks that held some, and the usage.
ANSWERS = {
    "llama.cpp/chat_stream": (LANDMARKS, 16, (37, 16)),
    "llama.cpp/chat_stream_ignore_eos": (LANDMARKS + CULTURE, 32, (37, 32)),
    "llama.cpp/chat_stream_nousage": ("The capital of France", 4, None),
    "llama.cpp/completions_stream": (", I was a young", 5, (4, 5)),
    "llama.cpp/completions_stream_utf8": ("🦙🦙🦙🦙", 4, (24, 12)),
    "transformers-serve/chat_stream": (PARIS, 7, (37, 8)),
    "transformers-serve/chat_stream_nousage": ("The capital of France", 4, None),
    "transformers-serve/completions_stream": (", I was a young", 5, (4, 5)),
    "vllm/chat_stream": (PARIS, 7, (37, 8)),
    "vllm/chat_stream_ignore_eos": (EXAMS, 27, (37, 32)),
    "vllm/chat_stream_nousage": ("The capital of France", 4, None),
    "vllm/completions_stream": (", I was a young", 5, (4, 5)),
    "vllm/completions_stream_utf8": ("🦙🦙🦙🦙", 4, (24, 12)),
}
FAILURES = {
    "llama.cpp/error_context_stream": ("http_400", "request (5031 tokens) exceeds the available context"),
    "llama.cpp/error_unknown_model": ("not_streamed", "did not stream"),
    "transformers-serve/chat_stream_ignore_eos": ("http_422", "Unexpected fields in the request: {'ignore_eos'}"),
    "transformers-serve/completions_stream_utf8": ("http_422", "Unexpected fields"),
    "transformers-serve/error_context_stream": ("http_400", "The prompt has 5031 tokens"),
    "transformers-serve/error_unknown_model": ("http_400", "Server is pinned to"),
    "triton/error_context": ("http_400", "context too long: 2001 > 1024"),
    "triton/error_context_stream": ("http_400", "context too long: 2001 > 1024"),
    "triton/error_midstream": ("stream_error", "deliberate mid-stream failure"),
    "triton/error_unknown_field": ("http_400", "parameter 'foo' has invalid type"),
    "triton/error_unknown_model": ("http_404", "Request for unknown model"),
    "vllm/error_context_stream": ("http_400", "parameter=input_tokens"),
    "vllm/error_unknown_model": ("http_404", "The model `nope` does not exist."),
}


def read(*parts):
    """Each part arrives at the time that is its number."""
    answer = StreamedResponse()
    for number, part in enumerate(parts):
        answer.feed(part, number)
    if not answer.done:
        answer.eof(len(parts))
    return answer


def said(answer):
    usage = answer.usage and (answer.usage.prompt_tokens, answer.usage.completion_tokens)
    return answer.cause, answer.content.decode(), len(answer.times_s), usage


def every_split(name):
    raw = (CAPTURES / f"{name}.http").read_bytes()
    yield read(*(raw[at : at + 1] for at in range(len(raw))))
    for at in range(len(raw)):
        yield read(*filter(None, (raw[:at], raw[at:])))


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(finish=None, **delta):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta, "finish_reason": finish}]}).encode()


def response(*events):
    return [HEAD, *map(chunk, events), chunk(b"")]


@pytest.mark.parametrize("name", ANSWERS)
def test_a_real_stream_reads_the_same_at_every_split(name):
    assert {said(answer) for answer in every_split(name)} == {(None, *ANSWERS[name])}


@pytest.mark.parametrize("name", FAILURES)
def test_a_real_error_keeps_its_message_at_every_split(name):
    ((cause, message),) = {(answer.cause, answer.message) for answer in every_split(name)}
    assert cause == FAILURES[name][0]
    assert FAILURES[name][1] in message


@st.composite
def spelt_streams(draw):
    """Some texts, and a response that says them in any of the spellings that the standard allows."""
    texts = draw(st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=6))
    newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    lines = []
    for text in texts:
        document = {"choices": [{"delta": {"content": text}}]}
        laid_out = json.dumps(document, ensure_ascii=draw(st.booleans()), indent=draw(st.sampled_from([None, 1])))
        lines += draw(st.lists(st.sampled_from([": ping", "id: 7", "retry: 5", "event: message", ""]), max_size=2))
        lines += [f"data:{draw(st.sampled_from(['', ' ']))}{line}" for line in laid_out.split("\n")] + [""]
    body = (draw(st.sampled_from(["", "\ufeff"])) + newline.join([*lines, "data: [DONE]", "", ""])).encode()
    raw = draw(
        st.sampled_from(
            [
                b"".join(response(*draw(cuts(body)))),
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body),
                b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n" + body,
            ]
        )
    )
    return texts, draw(cuts(raw))


def cuts(data):
    places = st.sets(st.integers(1, len(data) - 1), max_size=12).map(sorted)
    return places.map(lambda at: [data[a:b] for a, b in zip([0, *at], [*at, len(data)], strict=True)])


@given(spelt_streams())
def test_every_spelling_and_split_gives_the_same_answer(stream):
    texts, parts = stream
    assert said(read(*parts)) == (None, "".join(texts), len(texts), None)


TRICKY_TEXTS = ["a", " b", "m", "content", "é", ":", ",", '"', "\\", "\n", "", None, "<think>", "\n</think>", ["x"]]


@given(st.lists(st.tuples(st.sampled_from(TRICKY_TEXTS), st.sampled_from("mmma")), max_size=12), st.booleans())
def test_events_that_repeat_their_bytes_read_the_same_as_any_others(steps, ensure_ascii):
    documents = [{"model": model, "choices": [{"delta": {"content": text}}]} for text, model in steps]
    events = [b"data: %b\n\n" % json.dumps(each, ensure_ascii=ensure_ascii).encode() for each in documents]
    # After a comment, an event is always parsed in full.
    short, full = (read(*response(*(start + each for each in events), event("stop"))) for start in (b"", b":\n"))
    for name in ("cause", "content", "reasoning", "times_s", "answer_chunk"):
        assert getattr(short, name) == getattr(full, name)


@pytest.mark.parametrize(
    ("later", "content", "finish_reason"),
    [
        (b'"c", "x": "d"', b"abc", "stop"),
        (b'"c"}, "finish_reason": "length"}, {"delta": {"content": "d"', b"abc", "length"),
        (b'"c\xf0"', "abc\ufffd".encode(), "stop"),
    ],
)
def test_more_than_a_text_in_the_place_of_the_text_is_parsed_in_full(later, content, finish_reason):
    changed = event(content="b").replace(b'"b"', later)
    answer = read(*response(event(content="a"), event(content="b"), changed, event("stop")))
    assert (answer.content, answer.finish_reason) == (content, finish_reason)


def test_ctrl_c_during_parsing_is_not_taken_for_a_broken_response():
    class Interrupted(StreamedResponse):
        def on_body(self, piece):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Interrupted().feed(HEAD + chunk(b"data"), 0)


@given(st.sampled_from(sorted(ANSWERS)), st.data())
def test_a_damaged_stream_ends_in_an_answer_or_a_failure(name, data):
    raw = (CAPTURES / f"{name}.http").read_bytes()
    at = data.draw(st.integers(0, len(raw)))
    answer = read(raw[:at] + data.draw(st.binary(max_size=8)) + raw[at + data.draw(st.integers(0, 8)) :])
    assert answer.done
    assert answer.message if answer.cause else answer.times_s


@pytest.mark.parametrize(
    "delta",
    [{"content": "a"}, {"reasoning_content": "a"}, {"reasoning": "a"}, {"refusal": "a"}, {"tool_calls": [{"id": "a"}]}],
)
def test_the_clock_stops_at_the_first_output_of_any_kind(delta):
    answer = read(*response(event(role="assistant"), event(content=""), event(**delta), event("stop")))
    assert (answer.cause, list(answer.times_s)) == (None, [3])


@pytest.mark.parametrize(
    ("parts", "cause", "message"),
    [
        (response(), "empty", "no generated text"),
        (response(event(role="assistant"), b"data: [DONE]\n\n"), "empty", "no generated text"),
        (response(event(content="a")), "truncated", "after 1 chunks"),
        (response(event("stop", content="a"))[:-1], "truncated", "after 1 chunks"),
        (response(event(content="a"), b'data: {"error": {"message": "no memory"}}\n\n'), "stream_error", "no memory"),
        (response(event(content="a"), b"event: error\ndata: overloaded\n\n"), "stream_error", "overloaded"),
        (response(event(content="a"), event("abort")), "stream_error", "abort"),
        (response(b"data: {oops}\n\n"), "malformed", "{oops}"),
        (response(b"data: " + b"x" * (9 << 20)), "malformed", "over 8 MiB"),
        ([b"SSH-2.0-OpenSSH\r\n"], "malformed", "not valid HTTP"),
        ([], "connection", "without answering"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_answer_fails_with_its_cause(parts, cause, message):
    answer = read(*parts)
    assert answer.cause == cause
    assert message in answer.message
