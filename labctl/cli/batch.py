"""`labctl batch`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli import on_cluster
from labctl.cli.lab_connection import connect
from labctl.cli.options import detach_option, dry_run_option, json_option, lab_option, spec_from, study_command
from labctl.cli.terminal import force_option, print_fields, print_json, print_stderr, printable
from labctl.core.errors import InputError
from labctl.core.matching import DEFAULT_MATCH, MATCH_HELP, MATCH_RULES
from labctl.studies.batch import Batch

if TYPE_CHECKING:
    from labctl.studies.batch.batch_job import BatchJob


@study_command(Batch)
@click.argument("prompts_file", metavar="FILE", type=Path)
@click.option("--models", type=Path, metavar="FILE", help="A file that lists models, one on each line.")
@click.option("--column", default="", metavar="NAME", help="The column of prompts. [input, or another usual name]")
@click.option("--expected", metavar="COLUMN", help="Report the share of answers that match this column.")
@click.option("--match", type=click.Choice(MATCH_RULES, case_sensitive=False), metavar="RULE", help=MATCH_HELP)
@click.option("--encoding", default="utf-8", metavar="NAME", help="The encoding of FILE, such as euc-kr. [utf-8]")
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
    match: str | None,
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

    FILE is CSV, TSV, xlsx, Parquet, JSON or JSON Lines. If a batch is interrupted, run the same
    command to resume it. The exit status is 1 if a row failed.
    """
    from labctl.cli.progress_display import TerminalProgress
    from labctl.files.table_reader import TableFile
    from labctl.studies.batch.batch_input import BatchInput, read_models
    from labctl.studies.batch.batch_job import open_batch

    if match and not expected:
        raise InputError("--match needs --expected")
    options["model"] = (*options["model"], *(read_models(models) if models else ()))
    spec = spec_from(Batch, options, detach)
    source = BatchInput(TableFile(prompts_file, encoding), column, expected, match or DEFAULT_MATCH)
    stem = Path(prompts_file.stem if prompts_file.suffix.lower() == ".gz" else prompts_file).stem
    output = output or prompts_file.parent / f"{stem}-answers{source.default_output_format}"
    with open_batch(spec, source, output, force) as job:
        for note in job.snapshot.notes:
            print_stderr(note)
        if dry_run:
            _print_plan(job, lab_file, as_json)
            return
        if spec.on_cluster:
            _run_on_cluster(job, lab_file, detach, as_json)
        else:
            progress = TerminalProgress()
            try:
                job.run_locally(progress)
            except KeyboardInterrupt:
                progress.say("Stopped. The answers so far are saved. Run the same command to resume.")
                sys.exit(1)
            finally:
                progress.clear()
        sys.exit(_write_and_report(job, as_json))


def _print_plan(job: "BatchJob", lab_file: Path, as_json: bool) -> None:
    if job.spec.on_cluster:
        on_cluster.print_workflow(job.spec, lab_file, as_json)
        return
    plan = {"rows": job.snapshot.row_count, "models": ", ".join(job.spec.model), "output": str(job.output.path)}
    print_json({"plan": plan}) if as_json else print_fields(plan)


def _run_on_cluster(job: "BatchJob", lab_file: Path, detach: bool, as_json: bool) -> None:
    from labctl.studies.batch import cluster_batch

    cluster = connect(lab_file).for_new_work(lab_file)
    name = cluster_batch.submit(job, cluster, on_cluster.lab_or_any(lab_file))
    if detach:
        on_cluster.print_detached(name, as_json, "Run the same command without --detach to write the output.")
        sys.exit(0)
    cluster_batch.collect(job, cluster, name, on_cluster.follow(cluster, name, cancel_on_interrupt=True))


def _write_and_report(job: "BatchJob", as_json: bool) -> int:
    from labctl.cli.tables import print_table
    from labctl.studies.batch.batch_summary import totals_table

    result = job.write_output()
    job.finish(result)
    if as_json:
        print_json(result)
    else:
        print_table(totals_table(result.models))
        if cut := sum(each.cut for each in result.models):
            click.echo(f"{cut:,} answer(s) were cut at the token limit; --max-tokens is {job.spec.max_tokens}.")
        if calls := sum(each.tool_calls for each in result.models):
            click.echo(f"{calls:,} answer(s) are tool calls, written as JSON.")
        if result.written:
            click.echo(printable(f"Wrote {result.output} and {result.page}"))
    for notice in job.output.notices:
        print_stderr(notice)
    if not result.written:
        print_stderr(f"No row was answered, so {result.output} still holds the answers of an earlier run.")
    if result.warnings:
        count = sum(each.warnings for each in result.models)
        print_stderr(f"{count:,} answer(s) did not end normally: {result.warnings} lists them.")
    for each in result.models:
        if each.error and each.failed:
            print_stderr(f"Error: {each.model} stopped: {each.error}")
    if result.errors:
        failed = sum(each.failed for each in result.models)
        advice = " Run the same command to retry them." if failed > sum(each.withheld for each in result.models) else ""
        print_stderr(f"{failed:,} answer(s) are missing: {result.errors} lists the reasons.{advice}")
    return int(bool(result.errors) or not result.written)
