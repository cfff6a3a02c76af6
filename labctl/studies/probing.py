"""Trial requests before any load: does the server take these requests, and what does it add to a prompt?"""

import dataclasses

from labctl.adapters.tokenizer import Tokenizer
from labctl.core.errors import InputError, LabError
from labctl.core.records import Record
from labctl.core.workload import Workload
from labctl.sites.url import KEY_VARIABLE
from labctl.studies import inputs
from labctl.studies.driver import Driver

_TRIAL_WORDS = 8
_ATTEMPTS = 5
_REFUSALS = (400, 413, 422)
# What labctl adds to OpenAI's bare request, and what is lost when a server refuses it.
_OPTIONAL_FIELDS = {
    "ignore_eos": "The server refuses ignore_eos, so the model may stop before the length asked.",
    "stream_options": "The server refuses stream_options, so it may report no usage.",
}


def calibrated(driver: Driver, workload: Workload, longest: inputs.Longest) -> Workload:
    """`workload`, set to give prompts of just the length asked on this server.

    A server that fails for reasons of its own is measured all the same: that is a result.
    """
    server = driver.server
    longest.check(server.context_tokens)
    trial = inputs.synthetic(workload, workload.template_tokens + _TRIAL_WORDS, output_tokens=1)
    for _ in range(_ATTEMPTS):
        record = driver.send_one(trial)
        if record.http_status in _REFUSALS and _adapt(driver, record.message or ""):
            continue
        _raise_if_refused(driver, record)
        # One token can be half a character, which leaves the answer empty but counted.
        if not record.cause or record.input_tokens or record.cause in ("stalled", "unfinished"):
            break

    if record.tokens_from == "usage" and record.input_tokens:
        workload = dataclasses.replace(workload, template_tokens=max(0, record.input_tokens - _TRIAL_WORDS))
    elif not record.cause and not driver.tokenizer:
        driver.tokenizer = _own_tokenizer(server.endpoint.model)
        workload = inputs.with_tokenizer(workload, driver.tokenizer, server.endpoint.chat)
    inputs.check_room(workload)

    if not record.cause and not (longest.counted and server.context_tokens):
        known = {"words": workload.words, "template_tokens": workload.template_tokens}
        record = driver.send_one(dataclasses.replace(longest.workload, **known))  # type: ignore[arg-type]
        if record.http_status in _REFUSALS:
            raise InputError(f"the server refuses {longest.what}: {record.message}; {longest.remedy}")
    return workload


def _adapt(driver: Driver, refusal: str) -> bool:
    """Do without a field that the refusal names, unless the user set it; false if there is none."""
    server, endpoint = driver.server, driver.server.endpoint
    for name, note in _OPTIONAL_FIELDS.items():
        if name in refusal and name not in endpoint.body:
            server.endpoint = dataclasses.replace(endpoint, body={**endpoint.body, name: None})
            server.notes.append(note)
            return True
    # OpenAI's reasoning models ask for the newer name.
    if "max_completion_tokens" in refusal and endpoint.length_field == "max_tokens":
        server.endpoint = dataclasses.replace(endpoint, length_field="max_completion_tokens")
        return True
    return False


def _raise_if_refused(driver: Driver, record: Record) -> None:
    status, origin = record.http_status, driver.server.endpoint.origin
    if record.cause == "tls":
        raise LabError(f"TLS with {origin} failed: {record.message}")
    if not status or not 300 <= status < 500 or status in (408, 429):
        return
    if status in (401, 403):
        advice = f"put the API key in {KEY_VARIABLE}, or name its variable with --api-key-env"
    elif status < 400:
        advice = "labctl follows no redirect, so pass the final address as --url"
    else:
        advice = "check --model, --url, --endpoint and --body"
    raise InputError(f"{origin} answered HTTP {status}: {(record.message or '').rstrip('.')}; {advice}")


def _own_tokenizer(model: str) -> Tokenizer:
    try:
        return Tokenizer.named(model)
    except LabError as error:
        raise InputError(
            f"the server reports no token counts, and no tokenizer was found under the name {model}; "
            "pass --tokenizer with a hub id or a folder"
        ) from error
