"""A report concludes only what its evidence shows."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import labctl as api
from labctl.analysis import answers, baseline, documents, plots
from labctl.core.errors import InputError
from labctl.core.results import Capacity, Load, Summary, ThroughputWindow
from labctl.metrics import point_summary
from labctl.metrics.columns import RecordColumns
from labctl.store import run_folders
from tests.analysis.stores import add_run
from tests.metrics.queues import record

SLO = "ttft=500ms"
NONSENSE_0_2 = "The converted model's greedy output is not sane: it continued a repeating text with 'zx'."


def answer(store, **options):
    return answers.answer(api.load(store, **options).comparisons[0])


def winner(store, **options):
    series, best = api.load(store, **options).comparisons[0].ranking[0]
    return best and (series.gpu, best.point.load.rate)


def setting(**fields):
    def change(run):
        for name, value in fields.items():
            setattr(run, name, value)

    return change


def setting_points(**fields):
    return lambda run: [setting(**fields)(point) for point in run.points]


def add_search(store, gpu, per_s, price=1, rate=30, notes=(), warnings=()):
    def change(run):
        run.study, run.spec["rate"], run.notes = "size", [rate], list(notes)
        run.points[0].warnings = list(warnings)
        run.capacity = Capacity(per_s=per_s, interval=(0.9 * per_s, 1.1 * per_s), binding="ttft", ended="", seconds=1)

    return add_run(store, gpu, rates=[2], count=40, price=price, slo=SLO, change=change)


@pytest.mark.parametrize("tool", ["builtin", "aiperf"])
def test_later_misses_at_lower_loads_overrule_an_earlier_pass(tmp_path, tool):
    old = add_run(tmp_path, slots=20, rates=[40], slo=SLO)
    new = add_run(tmp_path, slots=1, rates=[1, 10, 20], slo=SLO, change=setting(tool=tool))
    assert winner(tmp_path) == ("l4", 1)
    results = api.load(tmp_path)
    assert list(results.points["outcome"]) == ["overruled", "carried", "missed", "missed"]
    assert [len(line.get_xdata()) for line in plots.latency(results).axes[0].lines if line.get_marker() == "x"] == [1]
    assert f"carried rate 40 in run {old.id}, but later did not carry rate 10, 20 (run {new.id})" in answer(tmp_path)[1]


def test_a_later_pass_overrules_earlier_misses_and_both_are_shown(tmp_path):
    old = add_run(tmp_path, slots=1, rates=[10, 40], slo=SLO)
    add_run(tmp_path, slots=20, rates=[40], slo=SLO)
    assert winner(tmp_path) == ("l4", 40)
    assert f"earlier did not carry rate 10, 40 (run {old.id})" in answer(tmp_path)[1]


def test_another_deployment_contradicts_nothing(tmp_path):
    add_run(tmp_path, slots=20, rates=[40], slo=SLO)
    add_run(tmp_path, slots=1, rates=[10], slo=SLO, set={"max_num_seqs": 1})
    assert winner(tmp_path) == ("l4", 40)


def test_searches_and_benchmarks_overrule_each_other(tmp_path):
    add_run(tmp_path, slots=20, rates=[4, 40], slo=SLO)
    add_search(tmp_path, "l4", 20)
    assert winner(tmp_path) == ("l4", 4)
    assert api.load(tmp_path).sizings[0].recommended == "l4"
    later = add_run(tmp_path, slots=1, rates=[10])
    found = api.load(tmp_path).sizings[0]
    assert found.recommended is None
    assert f"did not carry rate 10 (run {later.id})" in found.options[0].problem


def test_a_later_search_overrules_one_for_another_rate(tmp_path):
    add_search(tmp_path, "l4", 40, rate=100)
    add_search(tmp_path, "l4", 5)
    newer, older = api.load(tmp_path).sizings
    assert (newer.best.replicas, older.best) == (6, None)
    assert "An earlier search found 40.0 requests/s" in newer.best.warnings[0]


def test_a_model_that_produced_nonsense_never_wins(store):
    add_run(store, "t4", slots=20, rates=[50], price=0.1, change=setting(notes=[NONSENSE_0_2]))
    assert winner(store) == ("l4", 6)
    assert answer(store)[1] == "t4 is not ranked: its model produced nonsense in the output check."
    add_search(store, "t4", 50, notes=[NONSENSE_0_2])
    add_search(store, "l4", 8)
    assert api.load(store).sizings[0].recommended == "l4"


def test_warnings_appear_with_the_conclusion_in_every_format(labctl, tmp_path, monkeypatch):
    def change(run):
        run.notes, run.points[0].warnings = ["This ran on the CPU."], ["the server stalled once"]

    add_run(tmp_path / "results", rates=[2], count=40, change=change)
    warnings = ["Warning for l4: This ran on the CPU.", "Warning for l4: At rate 2, the server stalled once."]
    assert json.loads(labctl("report --json").stdout)["comparisons"][0]["answer"][1:3] == warnings
    texts = [labctl("report").stdout]
    drawn = []
    monkeypatch.setattr(documents, "PLOTTED", 0)
    monkeypatch.setattr(documents, "_bytes", lambda figure, **_: drawn.append(figure) or b"")
    for name in ("r.md", "r.csv", "r.html", "r.png"):
        documents.write(api.load(tmp_path / "results"), documents.checked_output(tmp_path / name))
    texts += [(tmp_path / name).read_text() for name in ("r.md", "r.csv", "r.html")] + [drawn[-1].texts[-1].get_text()]
    assert [all(each in text for each in warnings) for text in texts] == [True] * 5


def test_a_sizing_names_the_option_that_a_warning_is_about(tmp_path):
    add_search(tmp_path, "l4", 8, notes=["This ran on a T4."], warnings=["the server stalled once"])
    add_search(tmp_path, "a30", 4)
    assert api.load(tmp_path).findings[0].lines[-2:] == [
        "Warning for l4: This ran on a T4.",
        "Warning for l4: At rate 2, the server stalled once.",
    ]


def test_less_work_than_another_option_is_pointed_out(tmp_path):
    add_run(tmp_path, "l4", rates=[6], change=setting_points(output_tokens=Summary(4), cache_hit_rate=0.9))
    add_run(tmp_path, "t4", rates=[2], change=setting_points(cache_hit_rate=0))
    shorter, cached = answer(tmp_path)[1:3]
    assert "l4: Its answers were shorter than another option's (4.00 tokens against 11.0)" in shorter
    assert "(90% against 0%)" in cached


@pytest.mark.parametrize(
    ("slo_s", "percentile", "failed", "met"),
    [
        ({"ttft": 60}, 95, 0, True),
        ({"ttft": 60}, 99, 0, True),
        ({"ttft": 60}, 99.9, 0, None),
        ({"ttft": 60, "tpot": 1}, 95, 0, True),
        ({"ttft": 60, "tpot": 1}, 99, 0, None),
        ({"ttft": 0.08}, 95, 0, None),
        ({"ttft": 0.08}, 99, 0, False),
        ({"ttft": 0.05}, 95, 0, False),
        ({"e2e": 60}, 95, 0, None),
        ({"e2e": 60, "ttft": 0.05}, 95, 0, False),
        ({"e2e": 60}, 95, 30, False),
        ({"ttft": 60}, 95, 15, None),
    ],
)
def test_a_summary_decides_an_slo_only_where_its_percentiles_prove_it(slo_s, percentile, failed, met):
    point = point_summary.summarise(RecordColumns([record(0)]), Load(rate=5))
    point.ok, point.failed, point.e2e_ms = 300, failed, Summary()
    point.ttft_ms, point.tpot_ms = Summary(p50=53, p99=100), Summary(p50=14, p99=16)
    assert point_summary.slo_met_by_summary(point, slo_s, percentile) is met


def test_an_slo_that_cannot_be_judged_is_not_missed(tmp_path):
    run = add_run(tmp_path, rates=[2])
    assert "the SLO cannot be judged" in answer(tmp_path, slo="ttfat=60s")[0]
    assert "no GPU carries any load" in answer(tmp_path, slo="ttfat=50ms")[0], "the first token alone takes 100 ms"
    shutil.rmtree(Path(run.path, "records"))
    assert winner(tmp_path, slo="ttft=60s") == ("l4", 2)
    assert "the SLO cannot be judged" in answer(tmp_path, slo="ttfat=60s")[0]


@pytest.mark.parametrize("stored", [{}, {"requests_per_s": None, "output_tokens_per_s": None}], ids=["0.2", "null"])
def test_a_point_with_no_steady_window_is_unmeasured_and_not_a_miss(tmp_path, stored):
    add_run(tmp_path, rates=[2], count=20, change=setting_points(window=ThroughputWindow(0, 1, steady=False), **stored))
    results = api.load(tmp_path)
    assert answer(tmp_path)[0] == "With no SLO, no GPU can be recommended, because throughput was not measured."
    assert answers.ranking(results.comparisons[0]).rows[0][:2] == ["l4", "unknown"]
    assert plots.latency(results).axes[0].get_xlabel() == "Load (rate)"


def test_a_rate_ranks_by_the_cost_of_whole_replicas(labctl, store):
    def ranked(rate):
        found = json.loads(labctl(f"report --json --price h100-sxm=2.5 --rate {rate}").stdout)["comparisons"][0]
        return [(each["gpu"], each["replicas"], each["cost_per_month"]) for each in found["ranking"]]

    full_use = answer(store, price={"h100-sxm": 2.5})
    assert "h100-sxm is the cheapest" in full_use[0]
    assert "assumes full use" in full_use[1]
    assert ranked(6) == [("l4", 1, 730), ("h100-sxm", 1, 1825)]
    assert ranked(13) == [("h100-sxm", 1, 1825), ("l4", 3, 2190)]
    assert (
        answer(store, rate=12)[0] == "With no SLO, l4 is the cheapest for 12 requests/s: 2 replicas, at 1460 a month."
    )
    for wrong in (0, -1, float("nan")):
        with pytest.raises(InputError, match="above 0"):
            api.load(store, rate=wrong)


def test_a_rate_also_resizes_a_sizing(tmp_path):
    add_search(tmp_path, "l4", 8, price=1, rate=40)
    add_search(tmp_path, "a30", 40, price=3, rate=40)
    assert [api.load(tmp_path, rate=rate).sizings[0].recommended for rate in (None, 10)] == ["a30", "l4"]


def measured(store, count, ttft_s=0.1, gap_s=0.01):
    """One request after another, each a little different."""
    records, start_s = [], 0
    for number in range(count):
        records.append(record(start_s, ttft_s * (1 + number * 7 % 5 / 100), gap_s))
        start_s = records[-1].end_s
    point = point_summary.summarise(RecordColumns(records), Load(concurrency=1))
    return add_run(store, rates=[2], count=20, change=setting(points=[point]))


@pytest.mark.parametrize(
    ("count", "ttft_s", "outcome", "status"),
    [(3, 0.29, "inconclusive", 1), (3, 0.1, "inconclusive", 1), (30, 0.1, "passed", 0), (30, 0.29, "regression", 1)],
)
def test_too_little_evidence_is_inconclusive(labctl, tmp_path, count, ttft_s, outcome, status):
    old = measured(tmp_path / "results", count)
    measured(tmp_path / "results", count, ttft_s)
    assert json.loads(labctl(f"report --json --baseline {old.id}", status=status).stdout)["outcome"] == outcome
    printed = labctl(f"report --baseline {old.id}", status=status).stdout
    assert ("No regression" in printed, "inconclusive" in printed) == (outcome == "passed", outcome == "inconclusive")


def test_a_large_drop_with_a_wide_interval_is_not_the_same(tmp_path):
    old, new = measured(tmp_path, 200), measured(tmp_path, 200)
    point = new.points[0]
    point.intervals["output_tokens_per_s"] = (0, 1.1 * point.output_tokens_per_s)
    point.output_tokens_per_s *= 0.56
    found = baseline.judge(old, [new], 0.05)
    assert (found.outcome, found.differences[-1].verdict) == ("inconclusive", "unclear")
    point.output_tokens_per_s = None
    assert baseline.judge(old, [new], 0.05).outcome == "inconclusive"


def test_equal_runs_of_a_busy_server_pass(tmp_path):
    old, *others = (add_run(tmp_path, rates=[5, 20], count=400, seed=seed) for seed in range(6))
    assert [baseline.judge(old, [each], 0.05).outcome for each in others] == ["passed"] * 5


def test_a_report_replaces_only_its_own_unchanged_file(labctl, store, tmp_path):
    path = tmp_path / "r.csv"
    labctl("report -o r.csv")
    labctl("report -o r.csv")
    path.write_text("mine")
    assert "--force" in labctl.refusal("report -o r.csv")
    assert path.read_text() == "mine"
    labctl("report -o r.csv --force")
    assert [row["rank"] for row in csv.DictReader(path.read_text().splitlines())] == ["", "1", "", "", "2", ""]


def test_escapes_and_keys_in_an_old_store_reach_no_report(tmp_path, monkeypatch):
    run = add_run(tmp_path / "results", rates=[2], count=20)
    manifest = Path(run.path, run_folders.MANIFEST)
    stored = json.loads(manifest.read_text())
    text = "\x1b[2J\x1b]0;title\x07boom\x9b31m"
    stored["points"][0] |= {"warnings": [text], "failures": {"http_500": {"count": 1, "message": text}}}
    stored["spec"] |= {"tool_arg": ["--api-key hunter22"], "tag": [text]}
    manifest.write_text(json.dumps(stored | {"notes": [text], "error": text, "model": text}))
    monkeypatch.setattr(documents, "PLOTTED", 0)
    for name in ("r.md", "r.csv", "r.html"):
        documents.write(api.load(tmp_path / "results"), documents.checked_output(tmp_path / name))
        written = (tmp_path / name).read_text()
        assert "boom" in written
        assert [each for each in ("\x1b", "\x07", "\x9b", "2J", "hunter22") if each in written] == []
