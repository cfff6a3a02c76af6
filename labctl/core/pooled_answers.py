"""Checks the answers to embeddings and rerank requests. They are large, so the vectors are skipped and not parsed.

Each function returns the input tokens, or None if the server does not count them.
"""

import msgspec
from msgspec import Struct

# How a vector without numbers begins. llama.cpp writes NaN as null.
_NO_VECTOR = (b"null", b"[]", b'""', b"[null")


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    # Some hosted APIs report only this.
    total_tokens: int | None = None

    @property
    def input_tokens(self) -> int | None:
        return self.prompt_tokens or self.total_tokens or None


class _Embedding(Struct, gc=False):
    embedding: msgspec.Raw


class _Embeddings(Struct, gc=False):
    data: list[_Embedding]
    usage: _Usage | None = None


class _Ranked(Struct, gc=False):
    relevance_score: float


class _Ranking(Struct, gc=False):
    results: list[_Ranked]
    usage: _Usage | None = None


class _SglangRanked(Struct, gc=False):
    """SGLang answers with a bare list of these."""

    score: float
    meta_info: _Usage | None = None


_decode_embeddings = msgspec.json.Decoder(_Embeddings).decode
_decode_ranking = msgspec.json.Decoder(_Ranking | list[_SglangRanked]).decode


def check_embeddings(body: bytes | bytearray, texts: int) -> int | None:
    answer = _decode_embeddings(body)
    vectors = sum(not bytes(memoryview(each.embedding)[:5]).startswith(_NO_VECTOR) for each in answer.data)
    _check_count(vectors, "vector(s)", texts)
    return answer.usage.input_tokens if answer.usage else None


def check_ranking(body: bytes | bytearray, texts: int) -> int | None:
    answer: _Ranking | list[_SglangRanked] = _decode_ranking(body)
    if isinstance(answer, list):
        _check_count(len(answer), "score(s)", texts)
        return sum(each.meta_info.input_tokens or 0 for each in answer if each.meta_info) or None
    _check_count(len(answer.results), "score(s)", texts)
    return answer.usage.input_tokens if answer.usage else None


def _check_count(count: int, what: str, texts: int) -> None:
    if count != texts:
        raise ValueError(f"it has {count} {what} for {texts} text(s)")
