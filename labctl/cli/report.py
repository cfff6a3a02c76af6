"""`labctl report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.options import json_option, selection_options
from labctl.cli.terminal import complain, force_option, print_json
from labctl.core.errors import InputError

if TYPE_CHECKING:
    from labctl.analysis.comparisons import Comparison
    from labctl.analysis.frames import Results


@click.command()
@selection_options
@click.option("--slo", multiple=True, metavar="LIMITS", help="Such as ttft=500ms,tpot=50ms. [the runs' own]")
@click.option("--percentile", metavar="P", help="The share of requests that must meet every limit. [95]")
@click.option("--price", multiple=True, metavar="GPU=AMOUNT", help="Of one GPU for an hour. [the runs' own]")
@click.option("--rate", type=float, metavar="R", help="Rank by the cost of serving R requests/s. [assume full use]")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Also write a .html, .md, .csv or .png.")
@force_option
@click.option(
    "--baseline", metavar="RUN", help="Compare the latest run with this id or folder; exit 1 unless it passes."
)
@click.option("--tolerance", type=click.FloatRange(0, 1000), default=5, help="A change that counts, in percent. [5]")
@json_option
def report(
    results: str | None,
    output: Path | None,
    baseline: str | None,
    tolerance: float,
    force: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Say which GPU carries what load, at what cost.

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
    if baseline and chosen["rate"] is not None:
        raise InputError("--rate does not apply with --baseline, which compares the runs at each of their loads")
    write = documents.writer(output, force) if output else None
    found = load(results, **chosen)
    if baseline:
        sys.exit(_against(baseline, results, found, tolerance, as_json))
    if (found.entries or found.findings) and write and (notice := write(found)):
        complain(notice)
    for message in found.skipped:
        complain(f"Skipped: {message}")
    if not (found.entries or found.findings):
        raise InputError("no run there has a measured point; `labctl runs` lists the store")
    if not as_json:
        if found.entries:
            print_comparisons(found.comparisons)
        for finding in found.findings:
            print_finding(finding)
        return
    print_json(
        {
            "comparisons": [_as_json(each) for each in found.comparisons],
            "sizings": [msgspec.structs.replace(each, runs=[]) for each in found.sizings],
            "estimates": found.estimates,
            "runs": found.runs,
        }
    )


def _as_json(comparison: "Comparison") -> dict[str, Any]:
    from labctl.analysis.report_content import answer

    ranking = []
    for series, best in comparison.ranking:
        serving = comparison.serving(best)
        ranking.append(
            {
                "gpu": series.gpu,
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


def _against(name: str, store: str | None, found: "Results", tolerance: float, as_json: bool) -> int:
    from labctl.analysis import baseline
    from labctl.cli.tables import print_verdict
    from labctl.store.selection import select

    matches, _ = select(name) if Path(name).is_dir() else select(store, ids=name)
    if len(matches) != 1:
        raise InputError(f"--baseline must name one run, and {name} names {len(matches)}")
    verdict = baseline.judge(matches[0], found.runs, tolerance / 100)
    print_json(verdict) if as_json else print_verdict(verdict, baseline.table(verdict))
    return 0 if verdict.outcome == "passed" else 1
