"""`labctl import`."""

import sys
from pathlib import Path

import click

from labctl.cli.options import json_option, results_option
from labctl.cli.terminal import print_json, print_stderr


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=Path, metavar="PATH...")
@click.option("--gpu", metavar="G", help="The GPU that was measured. [from the folder's name]")
@click.option(
    "--gpu-count", type=click.IntRange(1, 1024), metavar="N", help="The number of GPUs. [from the file, or 1]"
)
@click.option("--model", metavar="MODEL", help="The model that was measured. [from the file]")
@click.option("--tag", multiple=True, metavar="TAG", help="A label to find the runs by.")
@click.option("--tokenizer", metavar="MODEL", help="For an export with no token counts. [from the file]")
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
    """Import results of genai-perf, AIPerf, GuideLLM, vllm bench serve or SGLang's bench_serving.

    \b
    Example:
      labctl import artifacts/ --gpu a100-80

    Folders are searched recursively. Points that are already stored are skipped. The exit status is 1 if a file
    could not be read.
    """
    from labctl.analysis.imports.importer import ImportOptions, import_all
    from labctl.cli.tables import print_listing
    from labctl.core.notation import comma_listed
    from labctl.store.run_folders import root

    options = ImportOptions(gpu, gpu_count, comma_listed(tag), tokenizer, model)
    summary = import_all(paths, root(results), options, print_stderr)
    if as_json:
        print_json({"runs": summary.runs})
    elif summary.runs:
        print_listing(summary.runs)
    for note in sorted(summary.notes):
        print_stderr(note)
    if summary.known:
        print_stderr(f"{summary.known} point(s) were in the store already.")
    sys.exit(bool(summary.failures))
