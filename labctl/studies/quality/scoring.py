"""Scores one variant while its server runs. It needs nothing from the other variants, so they may run in any order.

Each position is a request for one token. That reads the KV cache as real decoding does, so a quantised cache shows its
effect. The engine's prefix cache keeps the requests cheap.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from labctl import engines
from labctl.core import notation
from labctl.core.errors import InputError, LabError
from labctl.core.matching import matches
from labctl.core.results import QualitySample
from labctl.measure.experiment import Experiment
from labctl.serving.next_token import BatchNextTokenApi, ChatNextTokenApi, NextTokenApi
from labctl.serving.server import Server
from labctl.studies.quality.client import QualityClient
from labctl.studies.quality.sample import Passage, Text, choose_passages, fingerprint
from labctl.studies.quality.scores import Answer, Scores, write_scores
from labctl.workload.tokenizer import Tokenizer

if TYPE_CHECKING:
    from labctl.studies.quality.options import AgreementOptions

# Requests in flight, for a server that others may be using and for an engine that labctl started.
_URL_STREAMS, _ENGINE_STREAMS = 8, 32
# Slots are added only while their contexts total this many tokens.
_CACHE_TOKENS = 32_768
# One text in this many is scored twice, which shows how well the server agrees with itself.
_REPEAT_EVERY = 4


def passages_for(spec: "AgreementOptions", tokenizer: Tokenizer | None, texts: Sequence[Text]) -> list[Passage]:
    """Endpoints all get text, because what runs behind one, and which routes it lets through, is not certain."""
    tokenizer = None if spec.url else tokenizer
    return choose_passages(texts, spec.tokens, tokenizer, spec.request_kind, spec.longest_passage)


def scoring_settings(spec: "AgreementOptions", request_tokens: int) -> dict[str, int]:
    """More slots than usual for an engine that scores in batches, unless the user has sized it."""
    is_sized = spec.concurrency or {"max_num_seqs", "max_model_len"} & set(map(notation.key, spec.set))
    if spec.url or is_sized or not isinstance(engines.engine_of(spec).token_id_api(), BatchNextTokenApi):
        return {}
    return {"max_num_seqs": max(2, min(_ENGINE_STREAMS, _CACHE_TOKENS // request_tokens))}


def score(spec: "AgreementOptions", experiment: Experiment, server: Server) -> None:
    """Stores the predictions in the run's folder, and describes them in `Run.quality`."""
    if not server.endpoint.api.openai_compatible:
        raise InputError(f"quality cannot be measured on a {server.endpoint.api.name} server; use an OpenAI endpoint")
    texts = spec.read_texts()
    passages = passages_for(spec, experiment.site.tokenizer, texts)
    wanted = max(spec.concurrency, default=_URL_STREAMS if spec.url else _ENGINE_STREAMS)
    streams = min(wanted, server.settings.get("max_num_seqs") or wanted)
    client = QualityClient(server, streams, spec.timeout, experiment.progress)
    has_ids = not isinstance(passages[0].tokens[0], str)
    token_api = engines.ENGINES[server.engine].token_id_api() if has_ids and server.engine else None
    if has_ids and not token_api:
        raise InputError(f"quality cannot be measured on {server.engine}; choose another --engine")

    def answer(text: Text, _slot: int) -> Answer:
        written, is_cut = client.answer(text.prompt, spec.longest_answer)
        return Answer(text.prompt.where, written, matches(spec.match, written, text.expected), is_cut)

    experiment.progress.say(f"Scoring {sum(len(each.tokens) for each in passages):,} tokens of {len(passages)} texts")
    fitting = [each.within(server.context_tokens) if has_ids and server.context_tokens else each for each in passages]
    again = [each._replace(tokens=[]) if index % _REPEAT_EVERY else each for index, each in enumerate(fitting)]
    try:
        shortest = min(passages, key=lambda each: len(each.prefix))
        client.choose_api([token_api] if token_api else [NextTokenApi(), ChatNextTokenApi()], shortest.context(0))
        predictions = client.predict(fitting + again)
        scores = Scores(predictions[: len(fitting)], predictions[len(fitting) :])
        if questions := [each for each in texts if each.expected.strip()]:
            scores.answers = client.map("Answering", answer, questions)
    except LabError:
        server.confirm_alive()
        raise
    write_scores(experiment.path, scores)
    experiment.run.quality = QualitySample(
        reference=spec.reference_key,
        method=client.api.method,
        fingerprint=fingerprint(passages),
        tokens=sum(map(len, scores.predictions)),
        texts=sum(map(bool, scores.predictions)),
        texts_without_answer=sum(not each.is_answer for each in passages),
    )
    experiment.save()


def check_comparable(spec: "AgreementOptions", tokenizers: Mapping[str, Tokenizer | None]) -> None:
    """Refuses variants whose tokens cannot be compared with the first's. `tokenizers` has them by their names."""
    texts = spec.read_texts()
    fingerprints = {name: fingerprint(passages_for(spec, each, texts)) for name, each in tokenizers.items()}
    reference = next(iter(fingerprints))
    other = next((name for name, each in fingerprints.items() if each != fingerprints[reference]), None)
    if other is None or spec.expected:  # Accuracy can be compared in any case.
        return
    if not (tokenizers[other] and tokenizers[reference]):
        raise InputError(f"only one of {reference} and {other} has a tokenizer that labctl can read; pass --tokenizer")
    raise InputError(
        f"{other} has another tokenizer than {reference}, so their tokens cannot be compared; "
        "compare their accuracy with `labctl quality --prompts FILE --expected COLUMN`"
    )
