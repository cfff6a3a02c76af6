"""The workload of an estimate from a run: the run's own, with the changes that the user's options make."""

import random
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.results import Run
from labctl.studies.estimate import Estimate, stored_fit
from labctl.studies.estimate.simulated_workload import WORKLOAD_OPTIONS, SimulatedWorkload, simulated_workload
from labctl.studies.study_table import spec_of
from labctl.workload.conversations import Trace
from labctl.workload.tokenizer import Tokenizer

_ARRIVALS = {"arrivals", "burstiness"}
_RECORDED_REQUESTS = 5000


def workload_for(spec: Estimate, run: Run) -> SimulatedWorkload:
    inherited = _inherited(spec, run)
    if lengths := _recorded_lengths(spec, run):
        arrivals = {name: value for name, value in inherited.items() if name in _ARRIVALS}
        return simulated_workload(spec.changed(**arrivals), None, lengths)
    for name in inherited.keys() & ("prompts", "trace"):
        if not Path(inherited[name]).is_file():
            raise InputError(
                f"run {run.id} used {flag(name)} {inherited[name]}, which is not there; "
                f"pass the file as {flag(name)}, or give --input-tokens and --output-tokens"
            )
    if spec_of(run).prompts_configmap and not spec.explicit & {"prompts", "trace", "input_tokens"}:
        raise InputError(
            f"the prompts of run {run.id} are in a ConfigMap; pass them as --prompts, or give --input-tokens"
        )
    tokenizer = Tokenizer.named(spec.tokenizer) if spec.tokenizer else None
    return simulated_workload(spec.changed(**inherited), tokenizer)


def _inherited(spec: Estimate, run: Run) -> dict[str, Any]:
    """The run's options, without those that the user's own replace or rule out."""
    own, options = spec_of(run), Estimate.options()
    ruled_out = {other for name in spec.explicit & options.keys() for other in (name, *options[name].excludes)}
    values = {
        name: getattr(own, name)
        for name in own.given & set(WORKLOAD_OPTIONS) - ruled_out
        if not spec.explicit & set(options[name].excludes)
    }
    if not spec.rate or "arrivals" not in values:
        values = {name: value for name, value in values.items() if name not in _ARRIVALS}
    present = spec.given | values.keys()
    return {name: value for name, value in values.items() if _has_needs(name, present)}


def _has_needs(name: str, present: set[str]) -> bool:
    needs = Estimate.options()[name].needs
    return not needs or bool(present & set(needs))


def _recorded_lengths(spec: Estimate, run: Run) -> Trace | None:
    """For a run whose options do not give its requests' lengths. Its records do, with no file and no tokenizer."""
    own = spec_of(run)
    if spec.explicit & set(WORKLOAD_OPTIONS) - _ARRIVALS or not own.has_chosen_loads:
        return None
    # The records do not say which prefixes were shared. The file does.
    has_file = own.prompts or own.trace or own.prompts_configmap
    if not (run.imported_from or (has_file and own.turns == 1 and not stored_fit.had_cache_hits(run))):
        return None
    if not (points := stored_fit.recorded_points(run)):
        return None
    records = stored_fit.first_records(run, max(points, key=lambda number: points[number].ok), _RECORDED_REQUESTS)
    lengths = [(e.input_tokens, e.output_tokens) for e in records if not e.cause and e.input_tokens and e.output_tokens]
    random.Random(spec.seed or 0).shuffle(lengths)
    return Trace((), [each[0] for each in lengths], [each[1] for each in lengths])
