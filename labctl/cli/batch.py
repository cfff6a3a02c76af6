"""`labctl batch` and `labctl api`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.following import followed, lab_or_any, leave, print_workflow
from labctl.cli.lab import connect
from labctl.cli.options import SpecCommand, detach_option, json_option, lab_option, spec_from, spec_options
from labctl.cli.terminal import complain, force_option, print_fields, print_json, printable

if TYPE_CHECKING:
    from labctl.studies.batch.running import Batch


@click.command(cls=SpecCommand)
@click.argument("prompts_file", metavar="FILE", type=Path)
@spec_options("batch")
@click.option("--models", type=Path, metavar="FILE", help="More models, one on each line.")
@click.option("--column", default="", metavar="NAME", help="The column of prompts. [input, or another usual name]")
@click.option("--expected", metavar="COLUMN", help="Give the share of answers that match this column.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="Of FILE, such as euc-kr. [utf-8]")
@click.option("-o", "--output", type=Path, metavar="FILE", help="A .csv, .tsv, .xlsx or .jsonl. [FILE-answers]")
@click.option("--dry-run", is_flag=True, help="Check the options and files, and print the plan or the Workflow.")
@force_option
@detach_option
@json_option
@lab_option
def batch(
    prompts_file: Path,
    models: Path | None,
    column: str,
    expected: str | None,
    encoding: str,
    output: Path | None,
    dry_run: bool,
    force: bool,
    detach: bool,
    as_json: bool,
    lab_file: Path,
    **options: Any,
) -> None:
    """Run a file of prompts through a list of models.

    \b
    Examples:
      labctl batch prompts.csv --models models.txt --gpu l4 -o answers.csv
      labctl batch quiz.xlsx --model qwen --url localhost:8000 --expected truth

    FILE is CSV, TSV, xlsx, Parquet, JSON or JSON Lines. After a kill, the same command goes on where
    it stopped. The exit status is 1 if a row failed.
    """
    from labctl.cli.progress_display import TerminalProgress
    from labctl.studies.batch import running
    from labctl.studies.batch.batch_files import Files, output_format
    from labctl.studies.batch.model_list import read_models
    from labctl.studies.batch.sheet import Sheet

    options["model"] = (*options["model"], *(read_models(models) if models else ()))
    spec = spec_from("batch", options, detach)
    stem = Path(prompts_file.stem if prompts_file.suffix.lower() == ".gz" else prompts_file).stem
    output = output or prompts_file.parent / f"{stem}-answers{output_format(prompts_file, encoding)}"
    with running.prepared(spec, Files(Sheet(prompts_file, column, encoding), output, expected, force)) as job:
        for note in job.sheet.notes:
            complain(note)
        if dry_run:
            _describe(job, lab_file, as_json)
            return
        if spec.on_cluster:
            _on_cluster(job, lab_file, detach, as_json)
        else:
            progress = TerminalProgress()
            try:
                running.answer_here(job, progress)
            except KeyboardInterrupt:
                progress.say("Stopped. The answers so far are kept, and the same command goes on.")
                sys.exit(1)
            finally:
                progress.clear()
        sys.exit(_conclude(job, as_json))


def _describe(job: "Batch", lab_file: Path, as_json: bool) -> None:
    if job.spec.on_cluster:
        from labctl.studies.batch import clustered

        print_workflow(job.spec, clustered.prepare(job, lab := lab_or_any(lab_file)), lab, as_json)
        return
    plan = {"rows": job.sheet.count, "models": ", ".join(job.spec.model), "output": str(job.files.output)}
    print_json({"plan": plan}) if as_json else print_fields(plan)


def _on_cluster(job: "Batch", lab_file: Path, detach: bool, as_json: bool) -> None:
    from labctl.studies.batch import clustered

    cluster = connect(lab_file).to_be_used(lab_file)
    name = clustered.begin(job, cluster, lab_or_any(lab_file))
    if detach:
        leave(name, as_json, "The same command without --detach follows it and writes the output.")
        sys.exit(0)
    clustered.collect(job, cluster, name, followed(cluster, name, cancels=True))


def _conclude(job: "Batch", as_json: bool) -> int:
    from labctl.cli.tables import print_table
    from labctl.studies.batch.merging import summary

    merged = job.merged()
    job.finish(merged)
    if as_json:
        print_json(merged)
    else:
        print_table(summary(merged.models))
        if cut := sum(each.cut for each in merged.models):
            click.echo(f"{cut:,} answer(s) were cut at the limit; --max-tokens is {job.spec.max_tokens}.")
        if calls := sum(each.tool_calls for each in merged.models):
            click.echo(f"{calls:,} answer(s) are tool calls, written as JSON.")
        if merged.written:
            click.echo(printable(f"Wrote {merged.output} and {merged.page}"))
    for notice in job.outputs.notices:
        complain(notice)
    if not merged.written:
        complain(f"No row was answered, so {merged.output} still holds the answers of an earlier run.")
    if merged.warnings:
        count = sum(each.warnings for each in merged.models)
        complain(f"{count:,} answer(s) did not end normally: {merged.warnings} lists them.")
    for each in merged.models:
        if each.error and each.failed:
            complain(
                f"Error: {each.error}" if each.error.startswith(each.model) else f"Error: {each.model}: {each.error}"
            )
    if merged.errors:
        failed = sum(each.failed for each in merged.models)
        again = " The same command tries them again." if failed > sum(each.withheld for each in merged.models) else ""
        complain(f"{failed:,} answer(s) are missing: {merged.errors} says why.{again}")
    return int(bool(merged.errors) or not merged.written)


@click.command(cls=SpecCommand)
@spec_options("batch", without=("model",))
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", help="Any but loopback needs LABCTL_API_TOKEN. [127.0.0.1]"
)
@click.option("--port", default=8000, type=click.IntRange(0, 65535), metavar="N", help="0 takes a free one. [8000]")
@click.option("--max-upload", default=100, type=click.IntRange(1, 16384), metavar="MIB", help="Of a request. [100]")
@lab_option
def api(host: str, port: int, max_upload: int, lab_file: Path, **options: Any) -> None:
    """Take batches over HTTP.

    \b
    Example:
      labctl api --gpu l4
      curl -F input_csv=@prompts.csv -F model_list_txt=@models.txt \\
        localhost:8000/start-inference/
    """
    from labctl.api import app, job_queue

    spec = spec_from("batch", options | {"model": ("of each job",)})
    app.serve(job_queue.Jobs(spec, lab_file, complain), host, port, max_upload << 20, click.echo)
