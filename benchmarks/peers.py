"""Compares labctl with other load tools, on a server with known timings. See docs/performance.md.

    python -m benchmarks.peers [--repeats N] [--genai-perf PATH] [--aiperf PATH] [--vllm-rs PATH]

A tool that is neither given nor on PATH is skipped, with a message.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
from huggingface_hub import snapshot_download

from tests.standins.server import Running

# The other tools look up a tokenizer by the model's name.
MODEL = "openai-community/gpt2"
STREAMS, REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 256, 1024, 128, 256
LABCTL = str(Path(sys.executable).with_name("labctl"))


def labctl_command(url, requests, streams=STREAMS, output_tokens=OUTPUT_TOKENS):
    return (
        f"bench --url {url} --model {MODEL} --concurrency {streams} --requests {requests} --warmup 0 "
        f"--input-tokens {INPUT_TOKENS} --output-tokens {output_tokens} --results ."
    )


def labctl_ttfts_ms(folder):
    records = pq.read_table(next(folder.glob("*/*/records/000.parquet")))
    return (records["first_s"].to_numpy() - records["start_s"].to_numpy()) * 1000


def vllm_rs_command(url, requests):
    return (
        f"bench serve --backend openai-chat --base-url {url} --model {MODEL} --max-concurrency {STREAMS} "
        f"--num-prompts {requests} --random-input-len {INPUT_TOKENS} --random-output-len {OUTPUT_TOKENS} "
        "--ignore-eos --disable-tqdm --save-result --save-detailed --result-filename result.json"
    )


def vllm_rs_ttfts_ms(folder):
    return np.array(json.loads((folder / "result.json").read_text())["ttfts"]) * 1000


def nvidia_options(url, requests):
    return (
        f"profile -m {MODEL} -u {url} --endpoint-type chat --streaming --concurrency {STREAMS} "
        f"--request-count {requests} --synthetic-input-tokens-mean {INPUT_TOKENS} "
        f"--output-tokens-mean {OUTPUT_TOKENS} --artifact-dir out"
    )


def genai_perf_command(url, requests):
    return f"{nvidia_options(url, requests)} --server-metrics-url {url}/metrics"


def genai_perf_ttfts_ms(folder):
    export = json.loads(next(folder.rglob("profile_export.json")).read_bytes())
    requests = export["experiments"][0]["requests"]
    return np.array([(request["response_timestamps"][0] - request["timestamp"]) / 1e6 for request in requests])


def aiperf_command(url, requests):
    return f"{nvidia_options(url, requests)} --no-gpu-telemetry --no-server-metrics --ui-type none"


def aiperf_ttfts_ms(folder):
    lines = next(folder.rglob("profile_export.jsonl")).read_text().splitlines()
    return np.array([json.loads(line)["metrics"]["time_to_first_token"]["value"] for line in lines])


TOOLS = {
    "labctl": (labctl_command, labctl_ttfts_ms),
    "vllm-rs": (vllm_rs_command, vllm_rs_ttfts_ms),
    "genai-perf": (genai_perf_command, genai_perf_ttfts_ms),
    "aiperf": (aiperf_command, aiperf_ttfts_ms),
}


def run(command, folder):
    """The CPU seconds and the peak resident MB of a command and every process under it."""
    cpu_s, peak = {}, 0
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            resident = 0
            with contextlib.suppress(psutil.Error):
                for each in (process, *process.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        resident += each.memory_info().rss
                        cpu_s[each.pid] = sum(each.cpu_times()[:2])
            peak = max(peak, resident)
            time.sleep(0.1)
    if ended[1]:
        sys.exit(f"{' '.join(command)} failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    # The system's own total is exact, but leaves out processes that their parent never waited for.
    return max(ended[2].ru_utime + ended[2].ru_stime, sum(cpu_s.values())), peak / 1e6


def measure(tool, program, requests):
    command, ttfts_ms = TOOLS[tool]
    server = Running(ttft_s=0.1, gap_s=0.01, model=MODEL, keep_bodies=False)
    with server, tempfile.TemporaryDirectory() as folder:
        launched_s = time.time()
        cpu_s, peak_mb = run([program, *command(server.url, requests).split()], Path(folder))
        log = server.requests()
        true_ms = np.array([(entry["first_s"] - entry["received_s"]) * 1000 for entry in log[-requests:]])
        read_ms = ttfts_ms(Path(folder))
    return {
        "cpu_s": cpu_s,
        "tokens": sum(entry["max_tokens"] for entry in log),
        "peak_mb": peak_mb,
        "launch_s": log[0]["received_s"] - launched_s,
        # The tools share no request ids with the server, so times are paired by rank.
        "error_ms": float(np.percentile(np.abs(np.sort(read_ms) - np.sort(true_ms)), 99)),
    }


def compare(programs, repeats):
    rows = {tool: [] for tool in programs}
    for _ in range(repeats):  # The tools take turns, so that a slow period of the machine affects them all.
        for tool, program in programs.items():
            small, large = measure(tool, program, REQUESTS), measure(tool, program, 3 * REQUESTS)
            further_us = (large["cpu_s"] - small["cpu_s"]) / (large["tokens"] - small["tokens"]) * 1e6
            whole_us = small["cpu_s"] / small["tokens"] * 1e6
            rows[tool].append((further_us, whole_us, small["error_ms"], small["launch_s"], small["peak_mb"]))
            print(tool, *(f"{figure:.2f}" for figure in rows[tool][-1]), file=sys.stderr)
    print(f"Medians of {repeats}\n")
    print("| | CPU µs, each further token | CPU µs a token, whole run | TTFT error p99, ms | Launch, s | Peak MB |")
    print("|---|---|---|---|---|---|")
    for tool, figures in rows.items():
        print("|", " | ".join([tool, *(f"{median:.4g}" for median in np.median(figures, axis=0).round(2))]), "|")


def labctl_alone():
    helps_s = []
    for _ in range(11):
        began_s = time.perf_counter()
        subprocess.run([LABCTL, "bench", "--help"], check=True, stdout=subprocess.DEVNULL)
        helps_s.append(time.perf_counter() - began_s)
    print(f"\n--help: {statistics.median(helps_s):.3f} s")
    print(f"Peak MB at {10 * REQUESTS} requests: {measure('labctl', LABCTL, 10 * REQUESTS)['peak_mb']:.0f}")

    server = Running(ttft_s=0.5, gap_s=0.5, model=MODEL, keep_bodies=False)
    with server, tempfile.TemporaryDirectory() as folder:
        _, peak_mb = run([LABCTL, *labctl_command(server.url, 30_000, 10_000, 16).split()], Path(folder))
        point = json.loads(next(Path(folder).glob("*/*/manifest.json")).read_text())["points"][0]
        print(
            f"Streams held at once: {server.log()['most_running']}, by {point['workers']} process(es); "
            f"{point['failed']} failed; TTFT p99 {point['ttft_ms']['p99']:.0f} ms; peak {peak_mb:.0f} MB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    peers = [tool for tool in TOOLS if tool != "labctl"]
    for peer in peers:
        parser.add_argument(f"--{peer}", dest=peer, metavar="PATH", default=shutil.which(peer))
    options = vars(parser.parse_args())
    for peer in peers:
        if not options[peer]:
            print(f"{peer} is not on PATH, so it is skipped")
    programs = {peer: str(Path(options[peer]).absolute()) for peer in peers if options[peer]}
    # The other tools need the tokenizer.
    snapshot_download(MODEL, allow_patterns=["tokenizer*.json", "config.json", "vocab.json", "merges.txt"])
    compare({"labctl": LABCTL} | programs, options["repeats"])
    labctl_alone()


if __name__ == "__main__":
    main()
