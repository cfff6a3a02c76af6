"""`labctl estimate`."""

from pathlib import Path
from typing import Any

import click

from labctl.cli.options import SpecCommand, json_option, lab_option, spec_from, spec_options
from labctl.cli.terminal import complain, print_json


@click.command(cls=SpecCommand)
@spec_options("estimate")
@json_option
@lab_option
def estimate(as_json: bool, lab_file: Path, **options: Any) -> None:
    """Say, with no GPU, what fits and roughly how fast it will be.

    \b
    Example:
      labctl estimate --model Qwen/Qwen3-8B --gpu l4,a100-80 --concurrency 1,32

    It reads only the model's config.json. With no --gpu it takes the whole catalog.
    """
    import msgspec

    from labctl.cli.tables import print_finding
    from labctl.core import gpus
    from labctl.store import estimates
    from labctl.store.run_folders import root
    from labctl.studies import findings
    from labctl.studies.estimate.estimator import estimate

    spec, catalog = spec_from("estimate", options), gpus.CARDS
    if lab_file.exists():
        from labctl.lab.lab_file import read_catalog

        catalog = read_catalog(lab_file)
    found = [estimate(spec, model, catalog) for model in spec.model]
    if as_json:
        listed = [msgspec.structs.asdict(option) | {"model": each.model} for each in found for option in each.options]
        print_json({"estimate": True, "options": listed, "models": found})
    for each in found:
        if not as_json:
            print_finding(findings.of_estimate(each))
        # For `report`. It is not worth a new store.
        if (store := root(spec.results)).is_dir() or spec.results:
            try:
                estimates.save(store, each)
            except OSError as error:
                complain(f"Not kept in {store}: {error.strerror}")
