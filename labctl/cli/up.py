"""`labctl up`."""

from pathlib import Path

import click

from labctl.cli.options import lab_option
from labctl.cli.plan_prompt import confirm_plan, dry_run_option, show_plan, yes_option
from labctl.cli.terminal import print_stderr
from labctl.core.notation import comma_listed


@click.command()
@click.option("--stage", multiple=True, metavar="S,S", help="Run only these stages. --dry-run lists them all.")
@click.option("--image", metavar="IMAGE", help="The image of labctl's pods. It overrides images.python in lab.yaml.")
@yes_option
@dry_run_option
@lab_option
def up(stage: tuple[str, ...], image: str | None, yes: bool, dry_run: bool, lab_file: Path) -> None:
    """Create or update the lab that lab.yaml describes.

    \b
    Examples:
      labctl up
      labctl up --stage vllm --yes

    It is safe to run again at any time, and resumes after a failure or Ctrl-C.
    """
    from labctl.lab.lab_file import read_lab
    from labctl.provision import installation

    lab = read_lab(lab_file, image)
    stages = installation.select_stages(lab, comma_listed([name.lower() for name in stage]))
    if dry_run:
        show_plan(installation.dry_run(lab, stages))
    elif stages:
        installation.up(lab, lab_file, stages, lambda lines: confirm_plan(lines, yes), print_stderr)
        print_stderr("Done." if stage else "The lab is up. Next: `labctl status`, `labctl open argo`, `labctl bench`.")
