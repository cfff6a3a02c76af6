"""`labctl checkpoints`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from labctl.cli.options import json_option
from labctl.cli.terminal import print_json, print_stderr, printable
from labctl.core.errors import InputError, LabError, explaining_os_errors

if TYPE_CHECKING:
    from labctl.core.results import Checkpoint

_folder_argument = click.argument("folder", metavar="DIR", type=Path)


@click.group()
def checkpoints() -> None:
    """List, pick, annotate and prune fine-tuned checkpoints.

    \b
    Examples:
      labctl checkpoints list runs/exp1
      labctl bench --model runs/exp1@best:eval_loss --gpu local --rate 1

    They are folders named checkpoint-N, checkpoint_N, actor_checkpoint_N or model_N, in order of N.
    """


@checkpoints.command("list")
@_folder_argument
@json_option
def list_checkpoints(folder: Path, as_json: bool) -> None:
    """List the checkpoints, oldest first.

    \b
    Example:
      labctl checkpoints list runs/exp1
    """
    from labctl.checkpoints import folders, metric_direction
    from labctl.checkpoints.selectors import metric_names
    from labctl.cli.tables import print_table
    from labctl.core.formatting import TextTable

    checkpoints = folders.find(folder)
    rankings = [metric_direction.infer(name, checkpoints) for name in metric_names(checkpoints)]
    rows = [
        [
            *(each.path.removeprefix(f"{folder}/"), "-" if each.round is None else str(each.round), str(each.step)),
            _metrics_or_problem(each),
        ]
        for each in checkpoints
    ]
    if as_json:
        print_json({"checkpoints": checkpoints, "metrics": rankings})
    elif checkpoints:
        print_table(TextTable(["checkpoint", "round", "step", "metrics"], rows, (0, 3)))
        for ranking in rankings:
            click.echo(printable(f"{ranking}."))
    else:
        print_stderr(f"No checkpoints in {folder}")


def _metrics_or_problem(checkpoint: "Checkpoint") -> str:
    if checkpoint.incomplete:
        return f"INCOMPLETE: {checkpoint.incomplete}"
    if checkpoint.unknown_layout:
        return f"UNKNOWN LAYOUT: {checkpoint.unknown_layout}"
    return " ".join(f"{name}={value:g}" for name, value in checkpoint.metrics.items())


@checkpoints.command()
@_folder_argument
def latest(folder: Path) -> None:
    """Print the path of the latest complete checkpoint.

    \b
    Example:
      labctl checkpoints latest runs/exp1
    """
    from labctl.checkpoints import folders

    click.echo(folders.expand([f"{folder}@latest"])[0])


@checkpoints.command()
@_folder_argument
@click.option("--round", "round_number", type=click.IntRange(0), metavar="N", help="The round of training.")
@click.option("--metric", multiple=True, metavar="NAME=VALUE", help="A metric, such as eval_loss=0.41. Repeatable.")
def annotate(folder: Path, round_number: int | None, metric: tuple[str, ...]) -> None:
    """Record a round, the time and metrics in checkpoint_info.json.

    \b
    Example:
      labctl checkpoints annotate runs/exp1/checkpoint-500 --metric accuracy=0.83

    DIR is a checkpoint, a selector such as DIR@round:2, or a folder, which means its latest checkpoint.
    """
    import math

    from labctl.checkpoints import folders
    from labctl.checkpoints.selectors import INFO, NAME, SELECTOR
    from labctl.core import notation

    try:
        metrics = {name: float(value) for name, value in notation.pairs(notation.comma_listed(metric)).items()}
    except ValueError as error:
        raise InputError(f"--metric: {error}") from None
    if not all(map(math.isfinite, metrics.values())):
        raise InputError("--metric: a value must be a finite number")
    is_selected = (NAME.fullmatch(folder.name) and folder.is_dir()) or SELECTOR.fullmatch(str(folder))
    for path in folders.expand([str(folder) if is_selected else f"{folder}@latest"]):
        folders.annotate(Path(path), round_number, metrics)
        click.echo(printable(str(Path(path, INFO))))


@checkpoints.command()
@_folder_argument
@click.option("--keep", type=click.IntRange(1), required=True, metavar="N", help="Keep the newest N of each series.")
@click.option(
    "--best",
    "--metric",
    multiple=True,
    metavar="METRIC",
    help="Also keep the best by NAME, min:NAME or max:NAME. Repeatable. [every metric]",
)
@click.option("--incomplete", is_flag=True, help="Also delete half-written checkpoints. Stop any training first.")
@click.option("-y", "--yes", is_flag=True, help="Delete them. Without this it only shows what it would free.")
@json_option
def prune(folder: Path, keep: int, best: tuple[str, ...], incomplete: bool, yes: bool, as_json: bool) -> None:
    """Delete all but the newest and the best checkpoints.

    It keeps any checkpoint that it does not fully understand, and says why each one is kept.

    \b
    Example:
      labctl checkpoints prune runs/exp1 --keep 2 --best eval_loss --yes
    """
    import shutil

    from labctl.checkpoints import folders, protection, pruning

    checkpoints = folders.find(folder)
    rankings = pruning.rankings(best, checkpoints, str(folder))
    kept = pruning.reasons_to_keep(checkpoints, keep, rankings, incomplete, protection.not_understood(checkpoints))
    kept = protection.add_referenced(kept, checkpoints, folder)
    sizes = {each.path: protection.size_of(Path(each.path)) for each in checkpoints if each.path not in kept}

    def show(line: str) -> None:
        if not as_json:
            click.echo(printable(line))

    for ranking in rankings:
        advice = (
            ", so the lowest and the highest are kept. "
            f"To choose, pass --best min:{ranking.metric} or --best max:{ranking.metric}"
        )
        show(f"{ranking}{'' if ranking.direction else advice}.")
    for path, reasons in kept.items():
        show(f"keep    {path}: {'; '.join(reasons)}")
    for path, size in sizes.items():
        if yes:
            with explaining_os_errors(f"cannot delete {path}", kind=LabError):
                shutil.rmtree(path)
        show(f"delete  {path} ({size / 1e6:,.1f} MB)")
    total = f"{sum(sizes.values()) / 1e6:,.1f} MB in {len(sizes)} checkpoint(s)"
    if not sizes:
        show("There is nothing to delete.")
    else:
        show(f"Freed {total}." if yes else f"This would free {total}; --yes deletes them.")
    if as_json:
        print_json(
            {
                "deleted": yes,
                "paths": list(sizes),
                "bytes": sum(sizes.values()),
                "kept": [{"path": path, "reasons": reasons} for path, reasons in kept.items()],
                "metrics": rankings,
            }
        )
