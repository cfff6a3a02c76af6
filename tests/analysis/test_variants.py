from labctl.analysis import plots
from labctl.analysis.baseline import judge
from labctl.analysis.frames import load
from labctl.core.results import Capacity
from labctl.studies.size import Size
from tests.analysis.stores import add_run


def add_variant(store, slots, per_s=None, input_tokens=20):
    """With `per_s` it is a search that found that capacity."""

    def change(run):
        run.variant, run.varied = f"max_num_seqs={slots}", ["max_num_seqs"]
        run.workload = f"input_tokens={input_tokens}"
        if per_s:
            run.study, run.spec["rate"] = "size", [30]
            run.capacity = Capacity(per_s=per_s, interval=(per_s - 1, per_s + 1), binding="ttft", ended="", seconds=9)

    options = {"set": {"max_num_seqs": slots}, "input_tokens": input_tokens, "slo": "ttft=500ms"}
    return add_run(store, slots=slots, rates=(2,), count=60, price=1, change=change, **options)


def colours(figure):
    (legend,) = figure.legends or [figure.axes[0].get_legend()]
    lines = {each.get_label().partition(":")[0]: each.get_color() for each in legend.legend_handles}
    return {label: colour for label, colour in lines.items() if label.startswith("l4")}


def test_a_variant_keeps_its_name_and_colour_and_workloads_stay_apart(tmp_path):
    for slots, input_tokens in ((2, 20), (4, 20), (4, 40)):
        add_variant(tmp_path, slots, input_tokens=input_tokens)
    search = add_variant(tmp_path, 4, per_s=16)
    results = load(tmp_path)
    longer, shorter = (colours(plots.latency(results, each)) for each in results.comparisons)
    assert (list(shorter), len(set(shorter.values()))) == (["l4 max_num_seqs=2", "l4 max_num_seqs=4"], 2)
    assert longer == colours(plots.capacity([search], results.runs)) == dict([*shorter.items()][1:])
    assert list(results.points["variant"]) == ["max_num_seqs=2", "max_num_seqs=4", "max_num_seqs=4"]


def test_size_and_the_report_recommend_one_variant_for_each_workload(tmp_path):
    capacities = {(2, 20): 8, (4, 20): 16, (2, 40): 7, (4, 40): 4}
    runs = [add_variant(tmp_path, slots, per_s, tokens) for (slots, tokens), per_s in capacities.items()]
    vary = ["max_num_seqs=2,4", "input_tokens=20,40"]
    spec = Size.parse({"model": "org/m", "gpu": "l4", "slo": "ttft=500ms", "rate": 30, "vary": vary})
    conclusion = spec.conclude(runs)
    for sizings in (conclusion.document["sizings"], load(tmp_path).sizings[::-1]):
        assert [(each.workload, each.recommended_variant, len(each.options)) for each in sizings] == [
            ("input_tokens=20", "max_num_seqs=4", 2),
            ("input_tokens=40", "max_num_seqs=2", 2),
        ]
    assert "2 × l4 max_num_seqs=4" in conclusion.parts[0].summary.lines[0]


def test_a_baseline_is_compared_with_its_own_variant(tmp_path):
    baseline, again, other = (add_variant(tmp_path, slots) for slots in (2, 2, 4))
    assert judge(baseline, [again, other], tolerance=0.1).run == again.id
