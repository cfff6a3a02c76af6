"""`labctl estimate`."""

from pathlib import Path
from typing import Any

from labctl.cli.options import json_option, lab_option, spec_from, study_command
from labctl.cli.terminal import print_json, print_stderr
from labctl.studies.estimate import Estimate


@study_command(Estimate)
@json_option
@lab_option
def estimate(as_json: bool, lab_file: Path, **options: Any) -> None:
    """Estimate, without a GPU, what fits and how fast it will be.

    \b
    Example:
      labctl estimate --model Qwen/Qwen3-8B --gpu l4,a100-80 --concurrency 1,32

    It reads only the model's config.json. Without --gpu it lists every GPU in the catalog.
    """
    import msgspec

    from labctl.cli.tables import print_finding
    from labctl.core import gpus
    from labctl.store import estimates
    from labctl.store.run_folders import root
    from labctl.studies.estimate.estimate_summary import summarise_estimate
    from labctl.studies.estimate.estimator import estimate

    spec, catalog = spec_from(Estimate, options), gpus.CARDS
    if lab_file.exists():
        from labctl.lab.lab_file import read_catalog

        catalog = read_catalog(lab_file)
    results = [estimate(spec, model, catalog) for model in spec.model]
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
