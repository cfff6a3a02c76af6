"""How fast labctl lists, reports and imports. The stores hold simulated runs; the times are real.

python -m benchmarks.analysis
"""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.peers import LABCTL, MODEL, genai_perf_command, run
from labctl.core.gpus import CATALOG
from labctl.measure.tools.genaiperf import GenAiPerf
from tests.analysis.stores import add_run
from tests.standins.server import Running


def timed(line, folder):
    """The median duration of three runs in seconds, and the peak memory in MB."""
    seconds = []
    for _ in range(3):
        began_s = time.perf_counter()
        subprocess.run([LABCTL, *line.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - began_s)
    return statistics.median(seconds), run([LABCTL, *line.split()], folder)[1]


def copies(source, count, with_records):
    for number in range(count):
        target = source.with_name(f"{source.name}-{number}")
        shutil.copytree(source, target, ignore=None if with_records else shutil.ignore_patterns("records", "telemetry"))
        manifest = json.loads((source / "manifest.json").read_text())
        (target / "manifest.json").write_text(json.dumps(manifest | {"id": target.name}, indent=2))


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copies(Path(add_run(folder / "many").path), 4999, with_records=False)
        print("runs, of 5,000: {:.2f} s, {:.0f} MB".format(*timed("runs --results many", folder)))

        for index, gpu in enumerate(CATALOG[:10]):
            rates = [share * (index + 1) for share in (2, 5, 8, 14)]
            copies(
                Path(add_run(folder / "large", gpu, 2 * (index + 1), rates, 2500, price=1 + index).path),
                9,
                with_records=True,
            )
        figures = timed("report --results large --slo ttft=500ms --output report.html", folder)
        print("report, of 100 runs and 1,000,000 requests: {:.2f} s, {:.0f} MB".format(*figures))

    importing(8192)


def importing(requests):
    """genai-perf's own post-processing lasts from its export being written to its exit."""
    tool = GenAiPerf(print)
    with tempfile.TemporaryDirectory() as name:
        folder, readings = Path(name), []
        with Running(ttft_s=0.1, gap_s=0.01, model=MODEL, keep_bodies=False) as server:
            command = [tool.program, *genai_perf_command(server.url, requests).split()]
            process = psutil.Popen(command, cwd=folder, env=tool.environment(), stdout=subprocess.DEVNULL)
            while process.poll() is None:
                readings.append((time.time(), sum(process.cpu_times()[:2])))
                time.sleep(0.2)
        assert process.returncode == 0, "genai-perf failed"
        written_s = next(folder.rglob("profile_export.json")).stat().st_mtime
        cpu_s = readings[-1][1] - next(cpu_s for at_s, cpu_s in readings if at_s > written_s)
        print(f"genai-perf, of {requests:,} requests: {cpu_s:.1f} s of CPU in {readings[-1][0] - written_s:.1f} s")
        began_s = time.perf_counter()
        cpu_s, peak_mb = run([LABCTL, "import", "out"], folder)
        print(f"import: {cpu_s:.1f} s of CPU in {time.perf_counter() - began_s:.1f} s, {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
