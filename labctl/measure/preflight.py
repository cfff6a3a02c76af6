"""Sends trial requests before any load, to learn what the server accepts and how many tokens its template adds."""

import dataclasses
import secrets

from labctl.core.errors import InputError, LabError
from labctl.core.messages import plain_text
from labctl.core.records import Record
from labctl.engines import ENGINES
from labctl.measure.load_tester import LoadTester
from labctl.spec.target import KEY_VARIABLE
from labctl.workload import inputs
from labctl.workload.conversations import Prompt, Workload
from labctl.workload.tokenizer import Tokenizer

_TRIAL_WORDS = 8
_ATTEMPTS = 3
_REFUSALS = (400, 413, 422)
# The bounds on the length of the prompt that tests the prefix cache. Hosted APIs cache from 1,024 tokens.
_CACHE_TEST_TOKENS = (32, 2048)
# A repeated prompt came from a cache if its TTFT is below this share of a new prompt's TTFT, minus this margin.
_CACHED_SHARE, _CACHED_MARGIN_S = 0.8, 0.01


def check_and_adapt(tester: LoadTester, longest: inputs.LongestRequest) -> None:
    """Adapts the tester's workload, so that its prompts have the exact length on this server and miss its cache.

    A server that fails for reasons of its own is still measured, because that is a result too.
    """
    server, workload = tester.server, tester.workload
    longest.check(server.context_tokens)
    record, trial = _first_trial(tester, workload)

    if record.tokens_from == "usage" and record.input_tokens:
        workload = dataclasses.replace(workload, template_tokens=max(0, record.input_tokens - _TRIAL_WORDS))
        if workload.has_query:
            workload = _with_query_counted(tester, workload, trial, record.input_tokens)
    elif not record.cause and not tester.tokenizer:
        tester.tokenizer = _tokenizer_of(server.endpoint.model, "the server reports no token counts")
        workload = inputs.with_tokenizer(workload, tester.tokenizer, server.endpoint.kind)
    inputs.check_room(workload)
    if workload.images and record.http_status == 200:
        workload = _with_images_counted(tester, workload, trial, record, longest)
    if tester.spec.text == "natural":
        tokenizer = tester.tokenizer or _tokenizer_of(server.endpoint.model, "natural text must be cut to its length")
        workload = inputs.with_natural_text(workload, tokenizer)

    if workload.prompts and _needs_marked_prompts(tester, workload, longest, trial.output_tokens):
        workload = dataclasses.replace(workload, marks_prompts=True)
        server.notes.append(
            "Three random words were put before each prompt, to keep earlier points and runs out of the server's "
            "prefix cache."
        )
    is_counted = longest.counted and not (workload.prompts and inputs.uncounted_tokens(workload, tester.spec.body))
    if not record.cause and not (is_counted and server.context_tokens):
        known = {"words": workload.words, "template_tokens": workload.template_tokens}
        record = tester.send_one(dataclasses.replace(longest.workload, **known))  # type: ignore[arg-type]
        if record.http_status in _REFUSALS:
            raise InputError(f"the server refuses {longest.what}: {record.message}; {longest.remedy}")
    tester.workload = workload


def _with_images_counted(
    tester: LoadTester, workload: Workload, trial: Workload, without: Record, longest: inputs.LongestRequest
) -> Workload:
    """Only the server knows how many tokens its model makes of an image."""
    assert workload.images
    record = tester.send_one(dataclasses.replace(trial, images=workload.images))
    if record.http_status != 200:
        raise InputError(
            f"the server refuses a request with {workload.images.count} image(s): {record.message}; "
            "check that the model reads images, or lower --images or --image-size"
        )
    if record.tokens_from != "usage" or (tokens := (record.input_tokens or 0) - (without.input_tokens or 0)) <= 0:
        raise InputError(
            "the server counts no tokens for the images, so it may ignore them; "
            "use a model that reads images, on a server that reports its usage"
        )
    remedy = f"lower --images or --image-size, or {longest.remedy}"
    dataclasses.replace(longest, tokens=longest.tokens + tokens, remedy=remedy).check(tester.server.context_tokens)
    return dataclasses.replace(workload, images=dataclasses.replace(workload.images, tokens=tokens))


def _with_query_counted(tester: LoadTester, workload: Workload, trial: Workload, trial_tokens: int) -> Workload:
    """A cross-encoder reads the query again with each document. An embedding model that reranks reads it once."""
    with_two = tester.send_one(dataclasses.replace(trial, batch_size=2)).input_tokens
    if not with_two or (saved := 2 * trial_tokens - with_two) < trial.query_tokens:
        return workload
    tester.server.notes.append("The model reads the query once for each request, and not again with each document.")
    return dataclasses.replace(workload, lone_query_template_tokens=saved - trial.query_tokens)


def _first_trial(tester: LoadTester, workload: Workload) -> tuple[Record, Workload]:
    """Finds a request that the server accepts, and returns its record and its workload."""
    server = tester.server
    trial = inputs.synthetic(workload, workload.template_tokens + _TRIAL_WORDS, output_tokens=1)
    for _ in range(_ATTEMPTS):
        record = _send_adapting(tester, trial)
        # One token can be half a character, which leaves the answer empty but counted.
        if not record.cause or record.input_tokens or record.cause in ("stalled", "unfinished"):
            break
        if record.http_status not in _REFUSALS:
            _raise_if_refused(tester, record)
        if trial.output_tokens < workload.output_tokens:  # Reasoning models may refuse a limit of one token.
            trial = dataclasses.replace(trial, output_tokens=workload.output_tokens)
        elif record.http_status in _REFUSALS:  # The refusal may not name the field that is the cause.
            if not (plain := server.endpoint.without_extensions()):
                break
            server.endpoint, note = plain
            server.notes += filter(None, [note])
    _raise_if_refused(tester, record)
    return record, trial


def _send_adapting(tester: LoadTester, trial: Workload) -> Record:
    """Sends the trial again for as long as the server names an optional field that it refuses."""
    server = tester.server
    while (record := tester.send_one(trial)).http_status in _REFUSALS:
        if not (adapted := server.endpoint.without_rejected_field(record.message or "")):
            break
        server.endpoint, note = adapted
        server.notes += filter(None, [note])
    return record


def _needs_marked_prompts(
    tester: LoadTester, workload: Workload, longest: inputs.LongestRequest, output_tokens: int
) -> bool:
    """Whether the server may have a prefix cache that `cache_salt` does not isolate.

    One prompt is sent twice, with different salts, after another of the same length.
    """
    least, most = _CACHE_TEST_TOKENS
    tokens = min(max(least, len(plain_text(longest.workload.prompts[0].messages)) // 6), most)
    texts = inputs.synthetic(workload, workload.template_tokens + tokens, output_tokens)
    other, repeated = (texts.conversation(secrets.randbits(24), 0).messages for _ in range(2))
    *new, again = (
        _send_adapting(tester, dataclasses.replace(texts, prompts=[Prompt(messages)]))
        for messages in (other, repeated, repeated)
    )
    if again.cached_tokens is not None:
        # Behind a load balancer, or with a cache that is written late, one miss proves nothing.
        engine = ENGINES.get(tester.server.engine or "")
        has_salt = engine and engine.honours_cache_salt and tester.server.endpoint.sends_salt
        return not has_salt or again.cached_tokens > workload.template_tokens + least // 4
    if again.cause and not again.input_tokens:  # The test failed, so assume that there is a cache.
        return True
    *new_s, again_s = ((each.first_s or each.end_s) - each.start_s for each in (*new, again))
    return again_s < _CACHED_SHARE * min(new_s) - _CACHED_MARGIN_S


def _raise_if_refused(tester: LoadTester, record: Record) -> None:
    status, endpoint = record.http_status, tester.server.endpoint
    if record.cause == "tls":
        raise LabError(f"TLS with {endpoint.origin} failed: {record.message}")
    if not status or not 300 <= status < 500 or status in (408, 429):
        return
    if status in (401, 403):
        advice = f"put the API key in {KEY_VARIABLE}, or name its variable with --api-key-env"
    elif status < 400:
        advice = "labctl does not follow redirects, so pass the final address as --url"
    elif status in (404, 405):
        advice = "check --model, --endpoint and --url, which is the API's base URL and usually ends in /v1"
    else:
        advice = "check --model, --url, --endpoint and --body"
    raise InputError(f"{endpoint.address} answered HTTP {status}: {(record.message or '').rstrip('.')}; {advice}")


def _tokenizer_of(model: str, why_needed: str) -> Tokenizer:
    try:
        return Tokenizer.named(model)
    except LabError as error:
        raise InputError(
            f"{why_needed}, and no tokenizer was found under the name {model}; "
            "pass --tokenizer with a hub id or a folder"
        ) from error
