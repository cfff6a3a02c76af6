"""`labctl estimate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from labctl.cli.options import json_option, lab_option, spec_from, study_command
from labctl.cli.terminal import print_json, print_stderr
from labctl.studies.estimate import Estimate

if TYPE_CHECKING:
    from labctl.core.results import ModelEstimate


@study_command(Estimate)
@json_option
@lab_option
def estimate(as_json: bool, lab_file: Path, **options: Any) -> None:
    """Estimate, without a GPU, what fits and how fast it will be.

    \b
    Examples:
      labctl estimate --model Qwen/Qwen3-8B --gpu l4,a100-80 --concurrency 1,32
      labctl estimate --model Qwen/Qwen3-8B --rate 40 --slo ttft=500ms
      labctl estimate --from 20270131-120000-3fa9c1 --input-tokens 2000 --rate 5

    It simulates the engine, and measures nothing. With --model, the engine's speed comes from the catalog of GPUs.
    With --from it comes from a run of calibrate, bench or size, whose requests and price are then the defaults.
    """
    import msgspec

    from labctl.cli.tables import print_finding
    from labctl.store import estimates
    from labctl.store.run_folders import root
    from labctl.studies.estimate.estimate_summary import summarise_estimate

    spec = spec_from(Estimate, options)
    results = _estimates(spec, lab_file)
    if as_json:
        listed = [msgspec.structs.asdict(option) | {"model": each.model} for each in results for option in each.options]
        print_json({"estimate": True, "options": listed, "models": results})
    for each in results:
        if not as_json:
            print_finding(summarise_estimate(each))
        # The estimate is stored for `report`, but only if there is a results folder or --results names one.
        if (store := root(spec.results)).is_dir() or spec.results:
            try:
                estimates.save(store, each)
            except OSError as error:
                print_stderr(f"Could not store the estimate in {store}: {error.strerror}")


def _estimates(spec: Estimate, lab_file: Path) -> "list[ModelEstimate]":
    from labctl.studies.estimate.prices import read_lab_prices

    prices = read_lab_prices(lab_file) if lab_file.exists() else {}
    if spec.from_runs:
        from labctl.studies.estimate.from_runs import estimate_from_runs

        return estimate_from_runs(spec, prices)
    from labctl.core.gpus import CARDS
    from labctl.studies.estimate.estimator import estimate

    catalog = CARDS
    if lab_file.exists():
        from labctl.lab.lab_file import read_catalog

        catalog = read_catalog(lab_file)
    return [estimate(spec, model, catalog, prices) for model in spec.model]
