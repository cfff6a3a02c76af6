"""`labctl runs`."""

import click

from labctl.cli.options import json_option, results_option
from labctl.cli.terminal import complain, print_json
from labctl.core.errors import InputError


@click.command()
@click.argument("ids", nargs=-1, metavar="[RUN]...")
@click.option("--model", multiple=True, help="Only runs whose model's name holds this. Repeatable.")
@click.option("--gpu", multiple=True, metavar="G,G", help="Only runs on these, such as l4, local or url.")
@click.option("--tag", multiple=True, help="Only runs with this tag. Repeatable.")
@results_option
@json_option
def runs(
    ids: tuple[str, ...],
    model: tuple[str, ...],
    gpu: tuple[str, ...],
    tag: tuple[str, ...],
    results: str | None,
    as_json: bool,
) -> None:
    """List the stored runs, or show those whose id holds RUN.

    \b
    Examples:
      labctl runs --model smollm2
      labctl runs 20270102-1430 --json
    """
    from labctl.adapters.store.runs import list_runs, root
    from labctl.cli.tables import print_listing, print_run
    from labctl.core.gpus import named
    from labctl.core.notation import comma_listed

    store = root(results)
    if results and not store.is_dir():
        raise InputError(f"there is no folder {store}")
    found, damaged = list_runs(store)
    for message in damaged:
        complain(f"Skipped: {message}")
    if missing := [id_ for id_ in ids if not any(id_ in run.id for run in found)]:
        raise InputError(f"{store} has no run {missing[0]}; `labctl runs` lists them")
    gpus, tags = comma_listed([name.lower() for name in gpu]), comma_listed(tag)
    found = [
        run
        for run in found
        if (not ids or any(id_ in run.id for id_ in ids))
        and (not model or any(name.lower() in run.model.lower() for name in model))
        and (not gpus or named(run.gpu, gpus))
        and all(each in run.spec["tag"] for each in tags)
    ]
    if as_json:
        print_json({"runs": found})
    elif ids:
        for run in found:
            print_run(run)
            if run.error:
                complain(f"It ended with: {run.error}")
    elif found:
        print_listing(found)
    else:
        complain(f"No runs in {store}")
