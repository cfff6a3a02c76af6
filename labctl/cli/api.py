"""`labctl api`."""

from pathlib import Path
from typing import Any

import click

from labctl.cli.options import lab_option, spec_from, study_command
from labctl.cli.terminal import print_stderr
from labctl.studies.batch import Batch


@study_command(Batch, without=["model"])
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Any address except loopback needs LABCTL_API_TOKEN. [127.0.0.1]",
)
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), metavar="N", help="The port; 0 picks a free one. [8000]"
)
@click.option(
    "--max-upload", default=100, type=click.IntRange(1, 16384), metavar="MIB", help="The largest upload. [100]"
)
@lab_option
def api(host: str, port: int, max_upload: int, lab_file: Path, **options: Any) -> None:
    """Accept batches over HTTP.

    \b
    Example:
      labctl api --gpu l4
      curl -F input_csv=@prompts.csv -F model_list_txt=@models.txt \\
        localhost:8000/start-inference/
    """
    from labctl.api import app, job_queue

    # Each job brings its own models, but a spec needs one to be valid.
    spec = spec_from(Batch, options | {"model": ("of each job",)})
    app.serve(job_queue.JobQueue(spec, lab_file, print_stderr), host, port, max_upload << 20, click.echo)
