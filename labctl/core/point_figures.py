"""Which figures describe a point. One of embeddings or rerank has no output tokens, so its input tokens count."""

from collections.abc import Iterable

from labctl.core.results import Point


def generates(points: Iterable[Point]) -> bool:
    """Whether the answers were generated text, which has a TTFT and a TPOT."""
    return not any(point.texts_per_request for point in points)


def counted_side(points: Iterable[Point]) -> str:
    """The tokens that throughput, cost and energy refer to: "output" or "input"."""
    return "output" if generates(points) else "input"


def throughput_name(point: Point) -> str:
    return f"{counted_side([point])}_tokens_per_s"


def tokens_per_s(point: Point) -> float | None:
    return point.figure(throughput_name(point))
