"""Reads the trainer_state.json that the Trainer of transformers writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labctl.checkpoints.checkpoint_layout import TRAINER_STATE, read_json
from labctl.checkpoints.metric_direction import Direction

# The trainer logs an evaluation's timings together with its metrics. They are not metrics of the model.
_TIMINGS = ("runtime", "per_second", "preparation_time")


@dataclass
class TrainerState:
    # Both are keyed by step.
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)
    training_losses: dict[int, float] = field(default_factory=dict)
    best_metric: float | None = None
    best_checkpoint: str | None = None

    def directions(self) -> dict[str, Direction]:
        """Infers the trainer's metric and its direction, which the file does not name.

        `best_metric` is the minimum or the maximum of that metric's values.
        """
        history: dict[str, set[float]] = {}
        for metrics in self.evaluations.values():
            for name, value in metrics.items():
                history.setdefault(name, set()).add(value)
        matching = [name for name, values in history.items() if self.best_metric in values]
        if len(matching) != 1 or len(values := history[matching[0]]) < 2:
            return {}
        if self.best_metric == min(values):
            return {matching[0]: "min"}
        return {matching[0]: "max"} if self.best_metric == max(values) else {}

    def contradicts(self, other: "TrainerState") -> bool:
        """Checkpoints of one training run agree on the loss at every step that both have logged."""
        return any(other.training_losses.get(step, loss) != loss for step, loss in self.training_losses.items())


def read(folder: Path) -> TrainerState:
    """Returns an empty state if the file is missing or damaged."""
    raw = read_json(folder / TRAINER_STATE) or {}
    state = TrainerState(best_metric=finite_numbers(raw).get("best_metric"))
    if isinstance(best := raw.get("best_model_checkpoint"), str) and best:
        state.best_checkpoint = best
    elif type(step := raw.get("best_global_step")) is int:
        state.best_checkpoint = f"checkpoint-{step}"
    for entry in history if isinstance(history := raw.get("log_history"), list) else []:
        if isinstance(entry, dict) and type(step := entry.get("step")) is int:
            for name, value in finite_numbers(entry).items():
                if name == "loss":
                    state.training_losses[step] = value
                elif name.startswith("eval_") and not name.endswith(_TIMINGS):
                    state.evaluations.setdefault(step, {})[name] = value
    return state


def finite_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if type(value) in (int, float) and abs(value) < 1e300}
