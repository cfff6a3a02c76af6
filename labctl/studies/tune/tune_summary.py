"""The result of `labctl tune`, as text and a table."""

from labctl.core.formatting import TextTable, figure
from labctl.core.notation import text_of
from labctl.core.results import Capacity, Run, Trial, Tuning
from labctl.studies.summary import StudySummary, setting_texts, slo_text
from labctl.studies.tune import NOISE, Tune

_TRIALS_SHOWN = 8
_UNMEASURED = ("pruned", "crashed", "invalid", "skipped")


def summarise_tuning(run: Run) -> StudySummary:
    assert run.tuning
    tuning, spec = run.tuning, Tune.restore(run.spec)
    ranked = sorted(tuning.trials, key=lambda trial: -trial.score)
    shown = sorted(
        [*ranked[:_TRIALS_SHOWN], *(each for each in ranked[_TRIALS_SHOWN:] if not each.settings)],
        key=lambda trial: -trial.score,
    )
    names = list(spec.space)
    predicted = ["predicted"] if any(trial.predicted_per_s for trial in shown) else []
    rows = [
        [
            str(trial.number + 1),
            figure(trial.capacity.per_s if trial.capacity and not trial.capacity.problems else None),
            *(figure(trial.predicted_per_s) for _ in predicted),
            outcome_text(trial) + ("" if trial.settings else " (defaults)"),
            *(text_of((tuning.default_settings | trial.settings).get(name, "-")) for name in names),
        ]
        for trial in shown
    ]
    header = [
        "trial",
        "req/s",
        *predicted,
        "",
        *(name.removeprefix("max_num_").removesuffix("_size").removeprefix("gpu_") for name in names),
    ]
    outcomes = [trial.outcome for trial in tuning.trials]
    plural = "s" if len(outcomes) > 1 else ""
    counts = ", ".join(f"{outcomes.count(each)} {each}" for each in _UNMEASURED if each in outcomes)
    lines = [
        _verdict(run, spec),
        f"{len(outcomes)} trial{plural}{f' ({counts})' if counts else ''}; the best are listed below.",
        *_method_lines(tuning, spec),
        *run.notes,
    ]
    for outcome, label in (("crashed", "A crash"), ("invalid", "An invalid trial"), ("skipped", "Not started")):
        messages = [each.message.partition("\n")[0] for each in tuning.trials if each.outcome == outcome]
        lines += [f"{label}: {message}" for message in dict.fromkeys(messages)][:3]
    table = TextTable(header, rows, (header.index(""),))
    return StudySummary(f"Tune: {run.model} on {run.gpu}, {slo_text(spec)}", lines, table)


def outcome_text(trial: Trial) -> str:
    return "verified" if trial.outcome == "measured" and _is_verified(trial.capacity) else trial.outcome


def _is_verified(capacity: Capacity | None) -> bool:
    return bool(capacity and capacity.basis == "verified")


def _method_lines(tuning: Tuning, spec: Tune) -> list[str]:
    """What was simulated and what was measured."""
    if tuning.engine_starts is None:  # Release 0.2 simulated nothing, and did not count the starts.
        return []
    lines = [f"The engine was started {tuning.engine_starts} time(s), and {tuning.simulated} settings were simulated."]
    problems = [each.calibration.problem for each in tuning.trials if each.calibration and each.calibration.problem]
    if "ttfat" in spec.slo:
        lines.append("The simulator does not predict TTFAT, so Optuna chose the settings.")
    elif not spec.trial_goal.calibrates:
        lines.append(
            "A trial had no time to calibrate, so Optuna chose the settings. Raise --trial-time or --time-limit."
        )
    elif problems and not any(each.usable_calibration for each in tuning.trials):
        lines.append(f"Optuna chose the settings, as the simulator does not describe this engine: {problems[0]}.")
    if any(map(_is_verified, (tuning.winner, tuning.defaults, *(each.capacity for each in tuning.trials)))):
        lines.append(
            "A verified capacity is from a model that was fitted to that start, and checked under load near it."
        )
    if any(trial.predicted_per_s for trial in tuning.trials):
        lines.append("A predicted capacity is what the simulator expected before the start. It decides no score.")
    return lines


def _verdict(run: Run, spec: Tune) -> str:
    assert run.tuning
    tuning, options = run.tuning, " ".join(f"--set {each}" for each in setting_texts(run.tuning.best_settings))
    if tuning.problem:
        return f"Nothing can be recommended: {tuning.problem}."
    if run.output_check_failed and tuning.best_settings:
        return "Nothing can be recommended: the model produced nonsense in the output check of at least one trial."
    if tuning.winner and tuning.winner.problems:
        return (
            f"Keep the defaults: the second measurement of the best trial was not valid: {tuning.winner.problems[0]}."
        )
    if not (tuning.winner and tuning.winner.per_s):
        if not any(trial.score for trial in tuning.trials):
            return "No settings met the SLO."
        if run.status != "complete":
            return "The search has not finished."
        if tuning.simulated and len(tuning.trials) == 1:
            return f"Keep the defaults: no setting is predicted to gain more than {NOISE:.0%}."
        return "No trial beat the defaults."
    if tuning.defaults and tuning.defaults.problems:
        choice = f"{options} sustains {_rate_text(tuning.winner)}" if tuning.best_settings else "Keep the defaults"
        return (
            f"{choice}. The gain is unknown, as the defaults' measurement was not valid: {tuning.defaults.problems[0]}."
        )
    if tuning.gain is None or not tuning.defaults:
        return f"The defaults do not meet the SLO; {options} sustains {_rate_text(tuning.winner)}."
    low, high = (f"{end or 0:+.0%}" for end in tuning.gain_interval)
    unit = " per GPU" if spec.objective == "cost" and "tensor_parallel_size" in spec.space else ""
    figures = f"{_rate_text(tuning.winner)} against {_rate_text(tuning.defaults)}"
    if tuning.improved:
        return f"{options} gains {tuning.gain:.0%}{unit} ({low} to {high}) over the defaults: {figures}."
    choice = f"{options} is probably better" if tuning.best_settings else "Keep the defaults"
    return f"The gain is within the noise ({low} to {high}): {figures}. {choice}."


def _rate_text(capacity: Capacity) -> str:
    return f"{figure(capacity.per_s)} requests/s"
