"""Compares the CPU time that labctl and AIPerf take for a request for embeddings. See docs/performance.md.

python -m benchmarks.embeddings [--repeats N] [--aiperf PATH]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.peers import LABCTL, MODEL, run
from labctl.measure.tools.aiperf import AiPerf
from tests.standins.server import Running

STREAMS, REQUESTS, TEXTS, INPUT_TOKENS, DIMENSIONS = 16, 500, 8, 128, 1024


def labctl_command(url, requests):
    return (
        f"bench --url {url} --model {MODEL} --endpoint embeddings --batch-size {TEXTS} --input-tokens {INPUT_TOKENS} "
        f"--concurrency {STREAMS} --requests {requests} --warmup 0 --results ."
    )


def aiperf_command(url, requests):
    return (
        f"profile -m {MODEL} -u {url} --endpoint-type embeddings --batch-size-text {TEXTS} --concurrency {STREAMS} "
        f"--request-count {requests} --synthetic-input-tokens-mean {INPUT_TOKENS} --artifact-dir out "
        "--no-gpu-telemetry --no-server-metrics --ui-type none"
    )


def cpu_s(program, command, requests):
    server = Running(ttft_s=0.2, gap_s=0, model=MODEL, dimensions=DIMENSIONS, keep_bodies=False)
    with server, tempfile.TemporaryDirectory() as folder:
        seconds, _ = run([str(program), *command(server.url, requests).split()], Path(folder))
        assert len(server.log()["requests"]) >= requests
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--aiperf", metavar="PATH", help="by default, the one that labctl installs")
    options = parser.parse_args()
    snapshot_download(MODEL, allow_patterns=["tokenizer*.json", "config.json", "vocab.json", "merges.txt"])
    tools = {"labctl": (LABCTL, labctl_command), "aiperf": (options.aiperf or AiPerf(print).program, aiperf_command)}
    rows = {tool: [] for tool in tools}
    for _ in range(options.repeats):  # The tools take turns, so that a slow period of the machine affects both.
        for tool, (program, command) in tools.items():
            small_s, large_s = cpu_s(program, command, REQUESTS), cpu_s(program, command, 4 * REQUESTS)
            rows[tool].append(((large_s - small_s) / (3 * REQUESTS) * 1000, large_s / (4 * REQUESTS) * 1000))
            print(tool, *(f"{figure:.2f}" for figure in rows[tool][-1]), file=sys.stderr)
    print(f"Medians of {options.repeats}\n")
    print("| | CPU ms, each further request | CPU ms a request, whole run |\n|---|---|---|")
    for tool, figures in rows.items():
        print("|", " | ".join([tool, *(f"{statistics.median(each):.2f}" for each in zip(*figures, strict=True))]), "|")


if __name__ == "__main__":
    main()
