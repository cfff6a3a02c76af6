"""`labctl import`."""

import sys
from pathlib import Path

import click

from labctl.cli.options import json_option, results_option
from labctl.cli.terminal import complain, print_json


@click.command("import", short_help="Bring in the results of other load tools.")
@click.argument("paths", nargs=-1, required=True, type=Path, metavar="PATH...")
@click.option("--gpu", metavar="G", help="The GPU that was measured. [a folder's name, if it is one]")
@click.option("--gpu-count", type=click.IntRange(1, 1024), metavar="N", help="How many served it. [the file's, or 1]")
@click.option("--model", metavar="MODEL", help="The model that was measured. [the one that the file names]")
@click.option("--tag", multiple=True, metavar="TAG", help="A label to find the runs by.")
@click.option("--tokenizer", metavar="MODEL", help="For an export with no token counts. [the one that it names]")
@results_option
@json_option
def import_results(
    paths: tuple[Path, ...],
    gpu: str | None,
    gpu_count: int | None,
    model: str | None,
    tag: tuple[str, ...],
    tokenizer: str | None,
    results: str | None,
    as_json: bool,
) -> None:
    """Bring in results of genai-perf, AIPerf, GuideLLM, vllm bench serve or SGLang's bench_serving.

    \b
    Example:
      labctl import artifacts/ --gpu a100-80

    Folders are searched whole. What the store has already is left out. The exit status is 1 if a file was unreadable.
    """
    from labctl.analysis.imports.importer import Labels, import_all
    from labctl.cli.tables import print_listing
    from labctl.core.notation import comma_listed
    from labctl.store.run_folders import root

    labels = Labels(gpu, gpu_count, comma_listed(tag), tokenizer, model)
    imported = import_all(paths, root(results), labels, complain)
    if as_json:
        print_json({"runs": imported.runs})
    elif imported.runs:
        print_listing(imported.runs)
    for note in sorted(imported.notes):
        complain(note)
    if imported.known:
        complain(f"{imported.known} point(s) were in the store already.")
    sys.exit(bool(imported.failures))
