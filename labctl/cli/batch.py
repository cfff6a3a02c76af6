"""`labctl batch`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli import on_cluster
from labctl.cli.lab_connection import connect
from labctl.cli.options import detach_option, dry_run_option, json_option, lab_option, spec_from, study_command
from labctl.cli.terminal import complain, force_option, print_fields, print_json, printable
from labctl.studies.batch import Batch

if TYPE_CHECKING:
    from labctl.studies.batch.running import BatchJob


@study_command(Batch)
@click.argument("prompts_file", metavar="FILE", type=Path)
@click.option("--models", type=Path, metavar="FILE", help="More models, one on each line.")
@click.option("--column", default="", metavar="NAME", help="The column of prompts. [input, or another usual name]")
@click.option("--expected", metavar="COLUMN", help="Give the share of answers that match this column.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="Of FILE, such as euc-kr. [utf-8]")
@click.option("-o", "--output", type=Path, metavar="FILE", help="A .csv, .tsv, .xlsx or .jsonl. [FILE-answers]")
@dry_run_option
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
    spec = spec_from(Batch, options, detach)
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


def _describe(job: "BatchJob", lab_file: Path, as_json: bool) -> None:
    if job.spec.on_cluster:
        on_cluster.print_workflow(job.spec, lab_file, as_json)
        return
    plan = {"rows": job.sheet.count, "models": ", ".join(job.spec.model), "output": str(job.files.output)}
    print_json({"plan": plan}) if as_json else print_fields(plan)


def _on_cluster(job: "BatchJob", lab_file: Path, detach: bool, as_json: bool) -> None:
    from labctl.studies.batch import clustered

    cluster = connect(lab_file).for_new_work(lab_file)
    name = clustered.submit(job, cluster, on_cluster.lab_or_any(lab_file))
    if detach:
        on_cluster.print_detached(name, as_json, "The same command without --detach follows it and writes the output.")
        sys.exit(0)
    clustered.collect(job, cluster, name, on_cluster.follow(cluster, name, cancel_on_interrupt=True))


def _conclude(job: "BatchJob", as_json: bool) -> int:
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
