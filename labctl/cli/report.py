"""`labctl report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.options import json_option, selection_options
from labctl.cli.terminal import force_option, print_json, print_stderr
from labctl.core.errors import InputError

if TYPE_CHECKING:
    from labctl.analysis.comparisons import Comparison
    from labctl.analysis.frames import Results


@click.command()
@selection_options
@click.option("--slo", multiple=True, metavar="LIMITS", help="Latency limits, such as ttft=500ms. [as measured]")
@click.option("--percentile", metavar="P", help="The percentage of requests that must meet every limit. [95]")
@click.option("--price", multiple=True, metavar="GPU=AMOUNT", help="The hourly price of one GPU. [as measured]")
@click.option("--rate", type=float, metavar="R", help="Rank by the cost of serving R requests/s. [by cost per token]")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Also write a .html, .md, .csv or .png.")
@force_option
@click.option(
    "--baseline", metavar="RUN", help="Compare the latest run with this id or folder; exit 1 unless it passes."
)
@click.option(
    "--tolerance", type=click.FloatRange(0, 1000), default=5, help="The smallest change that counts, in %. [5]"
)
@json_option
def report(
    results: str | None,
    output: Path | None,
    baseline: str | None,
    tolerance: float,
    force: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Report which GPU carries what load, at what cost.

    \b
    Examples:
      labctl report --model qwen3 --slo ttft=500ms --price l4=0.7 -o report.html
      labctl report --rate 12 --price l4=0.7,h100-sxm=3
      labctl report --baseline 20270102-1430
    """
    import msgspec

    from labctl.analysis import documents
    from labctl.analysis.frames import load
    from labctl.cli.tables import print_comparisons, print_finding

    if baseline and output:
        raise InputError("--output does not apply with --baseline; --json gives the differences")
    if baseline and filters["rate"] is not None:
        raise InputError("--rate does not apply with --baseline, which compares the runs at each of their loads")
    destination = documents.checked_output(output, force) if output else None
    loaded = load(results, **filters)
    if baseline:
        sys.exit(_compare_with_baseline(baseline, results, loaded, tolerance, as_json))
    if destination and (loaded.entries or loaded.findings):
        documents.write(loaded, destination)
        if destination.notice:
            print_stderr(destination.notice)
    for message in loaded.skipped:
        print_stderr(f"Skipped: {message}")
    if not (loaded.entries or loaded.findings):
        raise InputError("none of the selected runs has a measured point; `labctl runs` lists the stored runs")
    if not as_json:
        if loaded.entries:
            print_comparisons(loaded.comparisons)
        for finding in loaded.findings:
            print_finding(finding)
        return
    print_json(
        {
            "comparisons": [_as_json(each) for each in loaded.comparisons],
            "sizings": [msgspec.structs.replace(each, runs=[]) for each in loaded.sizings],
            "quality": [msgspec.structs.replace(each, runs=[]) for each in loaded.qualities],
            "estimates": loaded.estimates,
            "runs": loaded.runs,
        }
    )


def _as_json(comparison: "Comparison") -> dict[str, Any]:
    from labctl.analysis.answers import answer

    ranking = []
    for series, best in comparison.ranking:
        serving = comparison.serving(best)
        ranking.append(
            {
                "gpu": series.gpu,
                "variant": series.entries[0].run.variant,
                "label": series.label,
                "run": best.run.id if best else None,
                "point": best.point if best else None,
                "replicas": serving.replicas if serving else None,
                "gpus": serving.gpus if serving else None,
                "cost_per_month": serving.cost_per_month if serving else None,
                "output_check_failed": series.output_check_failed,
            }
        )
    return {"workload": comparison.workload, "rate": comparison.rate, "answer": answer(comparison), "ranking": ranking}


def _compare_with_baseline(name: str, store: str | None, loaded: "Results", tolerance: float, as_json: bool) -> int:
    from labctl.analysis import baseline
    from labctl.cli.tables import print_verdict
    from labctl.store.selection import select

    matches, _ = select(name) if Path(name).is_dir() else select(store, ids=name)
    if len(matches) != 1:
        raise InputError(
            f"--baseline must name one run, but {name} matches {len(matches)}; `labctl runs` lists their ids"
        )
    verdict = baseline.judge(matches[0], loaded.runs, tolerance / 100)
    if as_json:
        print_json(verdict)
    else:
        print_verdict(verdict, baseline.table(verdict))
    return 0 if verdict.outcome == "passed" else 1
