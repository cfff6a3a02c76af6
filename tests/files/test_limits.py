"""Input past a stated limit is refused before it is held: each of these would take gigabytes."""

import resource

import pytest

BENCH, BATCH = "bench --model m --url localhost:1 --dry-run", "batch --model m --url localhost:1 --dry-run"
PROMPTS, TRACE = f"{BENCH} --rate 1 --prompts", f"{BENCH} --trace"
MEMORY = 600 << 20


@pytest.fixture
def refusal(labctl):
    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))

    # Not a forked command, because the libraries that it inherits have reserved more than this already.
    return lambda line: labctl(line, status=2, preexec_fn=capped).stderr


@pytest.mark.parametrize(
    ("command", "name", "head", "entry", "millions", "limit"),
    [
        (PROMPTS, "p.txt", "", "ab\n", 20, "1,000,000 prompts"),
        (PROMPTS, "p.csv", "id,text\r", "1,ab\r", 10, "1,000,000 prompts"),
        (PROMPTS, "p.jsonl", "", '"ab"\n', 10, "1,000,000 prompts"),
        (PROMPTS, "p.json", "[", '"ab",', 20, "1,000,000 prompts"),
        (TRACE, "t.csv", "timestamp,input_length,output_length\n", "1,1,1\n", 11, "10,000,000 requests"),
        (BATCH, "in.csv", "input\n", "a\n", 51, "50,000,000 lines"),
        (BATCH, "in.jsonl", "", "[", 20, "16 MiB"),
    ],
)
def test_too_many_entries(labctl, refusal, command, name, head, entry, millions, limit):
    (path := labctl.folder / name).write_text(head + entry * (millions * 10**6))
    assert limit in refusal(f"{command} {name}")
    path.unlink()


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        (PROMPTS, "1,024 MiB"),
        (TRACE, "1,024 MiB"),
        (BATCH, "16 GiB"),
        ("bench --file", "1 MiB"),
        ("up --lab", "1 MiB"),
        (f"{BATCH} in.csv --models", "1 MiB"),
    ],
)
def test_too_large_a_file(labctl, refusal, command, limit):
    with (path := labctl.folder / "big.csv").open("wb") as sparse:
        sparse.truncate(17 << 30)
    assert limit in refusal(f"{command} big.csv")
    path.unlink()


@pytest.mark.parametrize("command", [PROMPTS, TRACE, BATCH, "bench --file", "up --lab"])
def test_too_deep_a_nesting(labctl, command):
    (labctl.folder / "deep.jsonl").write_text('{"input": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "recursion" in labctl.refusal(f"{command} deep.jsonl")


@pytest.mark.parametrize("options", ["--rate 1e6", "--concurrency 1000000", "--rate 1e5 --duration 1h"])
def test_too_high_a_load(refusal, options):
    assert "00" in refusal(f"{BENCH} {options}")
