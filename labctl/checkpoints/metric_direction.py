"""Whether a lower or a higher value of a training metric is better. It is never guessed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from labctl.core.results import Checkpoint

Direction = Literal["min", "max"]

_SPLIT = r"((eval|val|valid|validation|dev|test|train)_)*"
_WELL_KNOWN: dict[Direction, re.Pattern[str]] = {
    # With several evaluation sets, the trainer names each loss eval_SET_loss.
    "min": re.compile(
        _SPLIT + r"((\w+_)?loss|cross_entropy|nll|perplexity|ppl|bpb|err|error|error_rate|wer|cer|mse|mae|rmse|kl)"
    ),
    "max": re.compile(
        _SPLIT + r"((mean_token_|token_|balanced_)?accuracy|acc|acc_norm|(macro_|micro_)?f1(_macro|_micro|_score)?"
        r"|precision|recall|exact_match|(sacre)?bleu|rouge_?(1|2|l|lsum)|meteor|chrf|(roc_)?auc|matthews_correlation"
        r"|pearson|spearmanr?|mrr|ndcg(_\d+)?|pass_\d+|reward)"
    ),
}
_REVERSING_WORDS = {"neg", "negative", "negated", "minus", "inv", "inverse", "delta", "forget"}


@dataclass(frozen=True)
class MetricRanking:
    """`direction` and `source` are None if the direction is not certain."""

    metric: str
    direction: Direction | None = None
    source: Literal["given", "name", "trainer_state"] | None = None

    def __str__(self) -> str:
        if not self.source:
            return f"{self.metric}: it is not certain whether lower or higher is better"
        source = {"given": "as you asked", "name": "a well-known metric", "trainer_state": "from trainer_state.json"}
        better = "lower" if self.direction == "min" else "higher"
        return f"{self.metric}: {better} is better ({self.direction}, {source[self.source]})"


def parse(request: str, checkpoints: Sequence[Checkpoint]) -> MetricRanking:
    """`request` is NAME, min:NAME or max:NAME."""
    if match := re.fullmatch(r"(min|max):(.+)", request, re.IGNORECASE):
        return MetricRanking(match[2], "min" if match[1].lower() == "min" else "max", "given")
    return infer(request, checkpoints)


def infer(metric: str, checkpoints: Sequence[Checkpoint]) -> MetricRanking:
    """The direction is known only if the metric's name and the trainer's state do not disagree.

    The trainer can be wrong, because by default it maximises any metric whose name does not end in "loss".
    """
    words = re.split(r"[\W_]+", metric.lower())
    from_name = {
        direction
        for direction, names in _WELL_KNOWN.items()
        if names.fullmatch("_".join(words)) and _REVERSING_WORDS.isdisjoint(words)
    }
    evidence = from_name | {
        each.trainer_directions[metric] for each in checkpoints if metric in each.trainer_directions
    }
    if len(evidence) != 1:
        return MetricRanking(metric)
    return MetricRanking(metric, evidence.pop(), "name" if from_name else "trainer_state")
