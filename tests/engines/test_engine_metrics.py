from pathlib import Path

import pytest
from pytest import approx

from labctl.engines import read_metrics
from tests.serving import pages

CAPTURES = Path(__file__).parents[1] / "data" / "captures"


@pytest.mark.parametrize(
    ("page", "readings"),
    [
        pytest.param(pages.VLLM, {"requests_running": 5, "kv_cache_use": 0.5}, id="vllm, data parallel"),
        pytest.param(pages.SGLANG, {"requests_running": 2, "requests_waiting": 3, "kv_cache_use": 0.4}, id="sglang"),
        pytest.param(pages.TGI, {"requests_running": 2, "requests_waiting": 7}, id="tgi"),
        pytest.param(pages.NIM, {"requests_running": 2, "requests_waiting": 1, "kv_cache_use": 0.5}, id="nim"),
        pytest.param(pages.ROUTER, {}, id="router"),
        pytest.param(pages.ROUTER + pages.VLLM, {"requests_running": 5, "kv_cache_use": 0.5}, id="router and engines"),
        pytest.param("sglang:token_usage NaN\n", {}, id="not a number"),
    ],
)
def test_each_engine_is_read_under_the_same_names(page, readings):
    assert read_metrics(page) == readings


@pytest.mark.parametrize(
    ("lines", "hits"),
    [
        pytest.param(["vllm:gpu_prefix_cache_queries_total 100", "vllm:gpu_prefix_cache_hits_total 70"], 70, id="old"),
        pytest.param(
            [
                f"vllm:{old}prefix_cache_{name}"
                for old in ("", "gpu_")
                for name in ("queries_total 100", "hits_total 70")
            ],
            70,
            id="old and new names",
        ),
        pytest.param(
            [
                'sglang:prompt_tokens_total{is_streaming="true",priority="1"} 90',
                'sglang:prompt_tokens_total{is_streaming="false",priority=""} 10',
                'sglang:cached_tokens_total{cache_source="device"} 50',
                'sglang:cached_tokens_total{cache_source="host"} 20',
            ],
            70,
            id="sglang",
        ),
        pytest.param(["sglang:prompt_tokens_total 100"], 0, id="sglang before a hit"),
        pytest.param(["llamacpp:prompt_tokens_total 30", "llamacpp:prompt_tokens_cached_total 70"], 70, id="llama.cpp"),
    ],
)
def test_cache_hits_are_read_as_each_engine_spells_them(lines, hits):
    assert read_metrics("\n".join(lines)) == {"prefix_cache_queries": 100, "prefix_cache_hits": hits}


def test_ranks_that_share_requests_count_once_and_data_parallel_ranks_add_up():
    page = "".join(
        f'sglang:{name}{{dp_rank="{dp}",tp_rank="{tp}",pp_rank="0",moe_ep_rank="{tp}"}} {value}\n'
        for name, values in {"num_running_reqs": (3, 5), "token_usage": (0.2, 0.4)}.items()
        for dp, value in enumerate(values)
        for tp in range(4)
    )
    assert read_metrics(page) == {"requests_running": 8, "kv_cache_use": approx(0.3)}


def test_a_queue_that_is_also_listed_by_priority_counts_once():
    page = "".join(f'sglang:num_queue_reqs{{priority="{name}"}} {n}\n' for name, n in {"": 5, "0": 2, "1": 3}.items())
    assert read_metrics(page) == {"requests_waiting": 5}


def test_the_histograms_of_a_real_page():
    readings = read_metrics((CAPTURES / "vllm" / "metrics.http").read_text())
    timings = {name: value for name, value in readings.items() if name.startswith("engine_")}
    sums_s = {"e2e": 3.0122, "ttft": 0.5439, "tpot": 0.1991, "queue": 0.0001, "prefill": 0.3944, "decode": 2.4706}
    expected = {f"engine_{name}_sum_s": value for name, value in sums_s.items()}
    assert timings == approx(expected | {f"engine_{name}_count": 5 for name in sums_s}, abs=1e-4)
