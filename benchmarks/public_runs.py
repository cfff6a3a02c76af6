"""Fits the simulator to the first part of public runs of vLLM on real GPUs, and prints its errors on the rest.

    python -m benchmarks.public_runs FOLDER

FOLDER holds one folder for each run of LLMServingSim's `bench/examples`, with its meta.json and requests.jsonl.
"""

import json
import sys
import time
from pathlib import Path

from labctl.core.records import Record
from labctl.simulate.fit import fit
from labctl.simulate.replay import MeasuredLoad

FITTED_COMPLETIONS = 60


def read_rows(folder):
    """`arrival_time` is on another clock. Some request was queued at once, which gives the offset."""
    rows = list(map(json.loads, (folder / "requests.jsonl").read_text().splitlines()))
    offset_s = min(row["queued_ts"] - row["arrival_time"] for row in rows)
    return sorted((row | {"start_ts": row["arrival_time"] + offset_s} for row in rows), key=lambda row: row["start_ts"])


def records_until(rows, until_s):
    """What a client would have recorded if it had stopped at that time."""
    records = []
    for row in rows:
        if row["start_ts"] < until_s:
            record = Record(start_s=row["start_ts"], end_s=min(row["last_token_ts"], until_s))
            record.input_tokens, record.asked_output_tokens = row["input_toks"], row["output_toks"]
            if row["first_token_ts"] <= until_s:
                record.first_s, record.last_s = row["first_token_ts"], record.end_s
            if row["last_token_ts"] <= until_s:
                record.output_tokens = row["output_toks"]
            else:
                record.cause = "unfinished"
            record.move_origin(rows[0]["start_ts"])
            records.append(record)
    return records


def errors_on_the_rest(folder):
    meta = json.loads((folder / "meta.json").read_text())
    rows = read_rows(folder)
    # Data parallel ranks that share their experts step together, so from outside they are one larger engine.
    engine = meta["engine_kwargs"]
    settings = {
        name: engine[name] * engine["data_parallel_size"] for name in ("max_num_seqs", "max_num_batched_tokens")
    }
    until_s = sorted(row["last_token_ts"] for row in rows)[FITTED_COMPLETIONS - 1]
    first_part = MeasuredLoad(records_until(rows, until_s))
    model = fit([first_part], settings, meta.get("kv_cache", {}).get("num_kv_tokens")).model

    whole = MeasuredLoad(records_until(rows, float("inf")))
    (ttft_s, e2e_s), columns = whole.replay_s(model), whole.columns
    tpot_s, until_s = (e2e_s - ttft_s) / (columns.output_tokens - 1), until_s - rows[0]["start_ts"]
    later_ends, later_firsts = columns.end_s > until_s, columns["first_s"] > until_s
    return (
        tpot_s[later_ends].mean() / columns.tpot_s[later_ends].mean() - 1,
        ttft_s[later_firsts].mean() / columns.ttft_s[later_firsts].mean() - 1 if later_firsts.any() else None,
    )


if __name__ == "__main__":
    print(f"{'error of the mean, on what the fit did not see':48}    TPOT    TTFT  fit s")
    for each in sorted(Path(sys.argv[1]).iterdir()):
        began_s = time.process_time()
        tpot, ttft = errors_on_the_rest(each)
        ttft_text = "-" if ttft is None else f"{ttft:+.1%}"
        print(f"{each.name:48}{tpot:+8.1%}{ttft_text:>8}{time.process_time() - began_s:7.1f}")
