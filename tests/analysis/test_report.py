import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
from pytest import approx

import labctl as api
from labctl.analysis import answers, plots
from labctl.core.errors import InputError
from labctl.core.gpus import CATALOG
from tests.analysis.stores import add_run, add_searches

HOSTILE = '=cmd|"<img src=x onerror=alert(1)>" $x$ [a](b)'


def answer(store, **options):
    return answers.answer(api.load(store, **options).comparisons[0])


def spoil(run):
    run.points[-1].valid, run.points[-1].problems = False, [HOSTILE]


def test_frames_are_tidy_and_filtered(store):
    results = api.load(store)
    assert (len(results.points), len(results.requests), set(results.telemetry["metric"])) == (6, 1200, {"gpu_use"})
    medians = results.requests.groupby(["run", "point"], observed=True)["ttft_ms"].median()
    assert medians.to_dict() == approx(results.points.set_index(["run", "point"])["ttft_ms_p50"].to_dict())
    today = results.runs[0].started[:10]
    for chosen, gpus in (
        ({"gpu": "H100_SXM"}, ["h100-sxm"]),
        ({"tag": "small", "model": "M", "until": today}, ["l4"]),
        ({"since": "2999-01-01"}, []),
    ):
        assert [run.gpu for run in api.load(store, **chosen).runs] == gpus
    assert api.load(results.runs[0].path).runs == results.runs[:1]
    assert api.load(store, model="none").requests.empty


def test_another_slo_or_price_changes_the_answer_with_no_rerun(store):
    assert "l4 is the cheapest: it carries 5.94" in answer(store, slo="ttft=500ms")[0]
    assert "h100-sxm is the cheapest: it carries " in answer(store, slo="ttft=500ms", price={"h100-sxm": 2})[0]
    assert "no GPU carries any load" in answer(store, slo="ttft=50ms")[0]
    assert api.load(store).points["slo_attainment"].isna().all(), "the store is not changed"


def test_an_slo_applied_afterwards_gives_the_figures_of_one_measured_with(tmp_path):
    measured = add_run(tmp_path / "a", slo="ttft=150ms", percentile=60, price=2)
    add_run(tmp_path / "b")
    assert api.load(tmp_path / "b", slo="ttft=150ms", percentile=60, price="l4=2").runs[0].points == measured.points


def test_a_point_that_is_not_valid_or_since_rerun_never_wins(store):
    add_run(store, "t4", slots=8, rates=(1, 30), price=0.01, change=spoil)
    assert api.load(store, gpu="t4").comparisons[0].ranking[0][1].point.load.rate == 1
    add_run(store, "l4", slots=1, rates=(6,), price=1)
    assert api.load(store, gpu="l4").comparisons[0].ranking[0][1].point.load.rate == 2


def test_other_workloads_and_settings_are_not_silently_compared(store):
    add_run(store, "l4", input_tokens=4000)
    add_run(store, "l4", set={"quantization": "fp8"}, slo="ttft=1s")
    usual, long = api.load(store).comparisons
    assert long.title == "org/m, 4000 tokens in, 11 tokens out"
    assert [series.label for series in usual.series] == ["h100-sxm", "l4", "l4 quantization=fp8"]
    said = " ".join(answers.answer(usual))
    assert all(words in said for words in ("differ in quantization", "had different SLOs", "cost was not compared"))
    with pytest.raises(InputError, match="2 workloads"):
        plots.latency(api.load(store))


def test_the_command_of_a_run_reproduces_it(labctl, serve):
    options = "--concurrency 1,2 --requests 2 --output-tokens 3 --slo ttft=1.5s --price url=2 --tag 'a b'"
    run = labctl.run(serve(), f"{options} --body 'stop=[\"a,b\"]' --body user=-1x")
    _, *words = shlex.split(answers.command(api.load(run["path"]).runs[0]))
    assert json.loads(labctl("", *words, "--dry-run", "--json").stdout)["spec"] == run["spec"] | {"seed": run["seed"]}


def test_the_command_has_a_time_limit_only_if_the_user_gave_one(tmp_path):
    (old,) = api.load(Path(__file__).parents[1] / "data" / "stores" / "1").runs
    assert old.spec["max_duration"] == 120
    assert answers.command(old).startswith("labctl bench --model m ")
    assert "--max-duration" not in answers.command(old)
    assert "--max-duration 120" in answers.command(add_run(tmp_path, rates=(2,), count=30, max_duration=120))


def test_a_study_of_a_later_release_is_not_ranked_as_a_benchmark(tmp_path):
    add_run(tmp_path, rates=(2,), count=30, change=lambda run: setattr(run, "study", "new"))
    results = api.load(tmp_path, slo="ttft=1s")
    assert (len(results.runs), results.comparisons, results.sizings) == (1, [], [])


@pytest.mark.parametrize("count", [1, 12])
def test_each_gpu_keeps_its_own_colour_and_axes_have_units(tmp_path, count):
    for index, gpu in enumerate(CATALOG[:count]):
        add_run(tmp_path, gpu, slots=index + 1, count=30, price=1)
    results = api.load(tmp_path)
    figures = [draw(results) for draw in (plots.latency, plots.interactivity, plots.cost, plots.distributions)]
    (colours,) = {tuple(line.get_color() for line in figure.legends[0].legend_handles[:count]) for figure in figures}
    assert len(set(colours)) == count
    labels = [label for figure in figures for axes in figure.axes for label in (axes.get_xlabel(), axes.get_ylabel())]
    assert all("(" in label or label == "ms" for label in labels)


def test_the_page_works_offline_and_names_stay_text(labctl, store, page, tmp_path):
    labctl.draws_plots = True
    add_run(store, model=HOSTILE, change=spoil)
    terminal = labctl("report --slo ttft=500ms --output report.html").stdout
    assert max(map(len, terminal.splitlines())) <= 80
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert [url for url in requested if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]
    assert page.locator("h2").first.inner_text().startswith(HOSTILE)
    assert "l4 is the cheapest" in page.locator(".answer").nth(1).inner_text()
    assert page.locator("tr.invalid").count() == 1
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert (len(widths), min(widths) > 1000) == (11, True)


def test_a_report_as_one_picture(labctl, store, tmp_path):
    labctl.draws_plots = True
    labctl("report --output r.PNG")
    assert (tmp_path / "r.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_other_formats(labctl, store, tmp_path):
    add_run(store, model=HOSTILE, change=spoil)
    labctl("report --output r.csv")
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert (len(rows), rows[-1]["model"], rows[-1]["problems"]) == (9, f"'{HOSTILE}", f"'{HOSTILE}")
    labctl("report --output r.md")
    prose = [line for line in (tmp_path / "r.md").read_text().splitlines() if not line.startswith("    ")]
    assert "| l4 | rate 6 |" in "\n".join(prose)
    assert not any('"<img' in line for line in prose)
    ranking = json.loads(labctl("report --model org/m --json").stdout)["comparisons"][0]["ranking"]
    assert [(each["gpu"], each["point"]["load"]) for each in ranking] == [
        ("l4", {"rate": 6}),
        ("h100-sxm", {"rate": 20}),
    ]


def test_a_damaged_or_unfinished_run_does_not_break_a_report(labctl, store):
    folder = Path(add_run(store, "t4", price=9, change=lambda run: setattr(run, "status", "running")).path)
    (folder / "records" / "001.parquet").write_bytes(b"PAR1 torn")
    shutil.copytree(folder, folder.with_name("other"))
    (folder.with_name("other") / "manifest.json").write_text('{"format_version": 1')
    result = labctl("report --slo ttft=500ms --output r.html")
    assert (result.stderr.count("Skipped"), "l4 is the cheapest" in result.stdout) == (2, True)
    assert len(api.load(store).requests) == 1600


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--output r.pdf", "ends in .html"),
        ("--slo ttft=5", "needs a unit"),
        ("--price t4=1", "these runs are on h100-sxm, l4"),
        ("--since 1/2/2027", "write a date as"),
        ("--model none", "none of the selected runs"),
        ("--baseline 2", "must name one run"),
    ],
)
def test_wrong_input(labctl, store, options, message):
    assert message in labctl.refusal(f"report {options}")


def test_a_report_shows_sizings_tunings_and_estimates_apart_from_benchmarks(labctl, store, page):
    before = labctl("report").stdout
    add_searches(store)
    assert labctl("report --output report.html").stdout.startswith(before)
    page.goto((labctl.folder / "report.html").as_uri())
    sized, tuned, estimated = page.locator(".answer").all_inner_texts()[:3]
    assert sized == "For 30 requests/s: 4 × l4, at 2920 a month."
    assert tuned.startswith("--set max_num_seqs=2 gains 25% (+20% to +30%)")
    assert estimated.startswith("An estimate, not a measurement")
