"""Times the quick commands, the Python API and the HTTP API, on a typical input and on one ten times as large.

python -m benchmarks.commands
"""

import json
import tempfile
import time
from pathlib import Path

from labctl.files.table_writer import write_sheet
from tests.analysis.stores import add_run, add_searches
from tests.api.test_api import Api
from tests.checkpoints.test_checkpoints import save
from tests.command import Labctl
from tests.small_models import CONFIGS
from tests.standins.server import Running


def seconds(call, *arguments):
    began_s = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began_s


def timings(labctl, server, scale):
    folder, rows = labctl.folder, [[f"{n:06}", f"Tell me about thing {n}. " * 8] for n in range(10_000 * scale)]
    (folder / "config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-30B-A3B"]))
    for number in range(10 * scale):
        add_run(folder / "results", rates=[5], count=1000, seed=number)
        save(folder / "exp" / f"checkpoint-{number}", eval_loss=number)
    add_searches(folder / "results")
    for kind in ("csv", "xlsx"):
        write_sheet(folder / f"in.{kind}", ["id", "input"], rows, untrusted_columns=0)
    where, points = f"--url {server.url} --max-tokens 2", ",".join(map(str, range(1, 1 + 3 * scale)))
    for name, line in {
        "estimate, the catalog × 3 concurrencies": f"estimate --model ./config.json --concurrency {points}",
        "checkpoints list, of 10": "checkpoints list exp",
        "checkpoints prune, of 10": "checkpoints prune exp --keep 1",
        "runs, of 10": "runs",
        "report as HTML, of 10 runs, a sizing and a tuning": "report --output report.html",
        "batch of 10,000 rows of CSV": f"batch in.csv --model m {where}",
        "batch of 10,000 rows of xlsx": f"batch in.xlsx --model m {where} --tag xlsx",
    }.items():
        yield name, seconds(labctl, line)

    from labctl import load

    yield "labctl.load().requests, of 10,000", seconds(lambda: load(folder / "results").requests)
    api, text = Api(labctl, where, max_upload=100), (folder / "in.csv").read_text()
    yield (
        "the API, from posting 10,000 rows to their output",
        seconds(
            lambda: api.get(f"/download-latest?job_id={api.ended(api.submit(text).json()['job_ids'][0])['job_id']}")
        ),
    )


def main():
    results = []
    for scale in (1, 10):
        with (
            tempfile.TemporaryDirectory() as name,
            Labctl(Path(name)) as labctl,
            Running(ttft_s=0, gap_s=0, keep_bodies=False) as server,
        ):
            results.append(dict(timings(labctl, server, scale)))
    for name in results[0]:
        print(f"{name:52}{results[0][name]:6.2f} s {results[1][name]:6.2f} s")


if __name__ == "__main__":
    main()
