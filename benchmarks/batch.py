"""The speed of `batch`: compared with `bench` on the same server, on a million rows, and on the real llama.cpp.

python -m benchmarks.batch [saturation] [million] [real]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from labctl.workload.vocabulary import WORDS
from tests.small_models import MODEL
from tests.standins.server import Running


def labctl(folder, line):
    """Runs a command. Returns its JSON output, its duration in seconds and its peak memory in MB."""
    began_s = time.monotonic()
    command = [sys.executable, "-m", "labctl", *line.split(), "--json"]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(output), time.monotonic() - began_s, usage.ru_maxrss / 1024


def write_prompts(folder, count, words=40):
    with Path(folder, "in.csv").open("w") as file:
        file.write("id,input\n")
        file.writelines(
            f"{n:07},Write a story with: {' '.join(random.choices(WORDS, k=words))}\n" for n in range(count)
        )


def saturation():
    for slots, gap_s in ((4, 0.002), (64, 0.01), (400, 0.03)):
        with tempfile.TemporaryDirectory() as folder, Running(slots=slots, gap_s=gap_s, keep_bodies=False) as server:
            where = f"--model m --url {server.url}"
            result = labctl(
                folder, f"bench {where} --concurrency {2 * slots} --duration 10s --input-tokens 52 --output-tokens 32"
            )[0]
            best = result["runs"][0]["points"][0]["requests_per_s"]
            write_prompts(folder, rows := round(30 * best))
            _, seconds, _ = labctl(folder, f"batch in.csv {where} --max-tokens 32")
            print(f"{slots} slots: bench {best:.0f} requests/s; batch, end to end, {rows / seconds / best:.0%} of that")


def million():
    with tempfile.TemporaryDirectory() as folder, Running(ttft_s=0, gap_s=0, keep_bodies=False) as server:
        write_prompts(folder, 1_000_000)
        result, seconds, megabytes = labctl(folder, f"batch in.csv --model m --url {server.url} --max-tokens 2")
        print(f"{result['models'][0]['answered']:,} rows: {seconds:.0f} s, {megabytes:.0f} MB")


def real():
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(folder, 96, words=5)
        line = f"batch in.csv --model {MODEL} --gpu local --max-tokens 64"
        adapting, alone = (
            labctl(folder, f"{line} {more}")[0]["models"][0]["output_tokens_per_s"]
            for more in ("", "--concurrency 1 --tag 1")
        )
        print(f"llama.cpp: {adapting:.0f} tokens/s, {adapting / alone:.1f} times the {alone:.0f} of one row at a time")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["saturation", "million", "real"]:
        globals()[name]()
