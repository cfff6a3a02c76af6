import json

QUICK = "bench --model m --concurrency 1 --requests 4 --warmup 0 --input-tokens 8"


def test_named_endpoints_are_compared_and_one_that_is_gone_stops_no_other(labctl, serve):
    urls = f"--url old={serve().url} --url gone=127.0.0.1:1 --url new={serve().url}/v1?key=a-secret-key"
    result = labctl(f"{QUICK} {urls} --price new=1.80 --vary output_tokens=2,3 --json", status=1)
    found = json.loads(result.stdout)
    assert [
        (run["gpu"], run["price_per_hour"], run["points"][0]["output_tokens"]["mean"]) for run in found["runs"]
    ] == [
        ("old", None, 2),
        ("old", None, 3),
        ("new", 1.8, 2),
        ("new", 1.8, 3),
    ]
    assert [run["seed"] for run in found["runs"][:2]] == [run["seed"] for run in found["runs"][2:]]
    assert [each["gpu"] for each in found["skipped"]] == ["gone", "gone"]
    assert "Skipping m on gone output_tokens=2: cannot reach" in result.stderr

    report, listing = labctl("report --json").stdout, labctl("runs").stdout
    labels = [sorted(each["label"] for each in one["ranking"]) for one in json.loads(report)["comparisons"]]
    assert labels == [["new", "old"]] * 2
    assert "new output_tokens=3" in listing
    assert "a-secret-key" not in result.stdout + result.stderr + report


def test_a_dry_run_lists_the_runs_of_a_spec_file(labctl, tmp_path):
    (tmp_path / "spec.yaml").write_text(
        "url: {a: '127.0.0.1:1?k=secret', b: '127.0.0.1:2'}\nvary: {output_tokens: [2, 3]}"
    )
    plan = json.loads(labctl(f"{QUICK} --dry-run --json -f", tmp_path / "spec.yaml").stdout)["plan"]
    assert plan["runs"] == "4: a output_tokens=2, a output_tokens=3, b output_tokens=2, b output_tokens=3"
    assert plan["server"] == "a=http://127.0.0.1:1?<hidden>, b=http://127.0.0.1:2"
