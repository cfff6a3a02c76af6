import pytest

BENCH = "bench --model m --url 127.0.0.1:1 --rate 1 --dry-run"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{BENCH} --url 127.0.0.1:2", "a URL without a name"),
        (f"{BENCH} --requests=4 --requests 8", "--requests"),
        ("report -o a.md --output b.md", "--output"),
        ("checkpoints prune . --keep 9 --keep 1", "--keep"),
        ("bench --model m --gpu local --rate 1 --set max_num_seqs=4 --set max-num-seqs=8", "max-num-seqs"),
        (f"{BENCH} --slo ttft=1s,TTFT=2s", "TTFT"),
        (f"{BENCH} --price url=1 --price url=2", "url"),
        (f"{BENCH} --body top_k=1 --body '{{\"top_k\": 2}}'", "top_k"),
        (f"{BENCH} --header 'X-A: 1' --header 'x-a: 2'", "x-a"),
    ],
)
def test_an_option_or_a_key_that_is_given_twice_is_refused(labctl, line, named):
    assert f"{named} is given more than once" in labctl.refusal(line)


def test_repeatable_options_and_flags_may_be_given_twice(labctl):
    assert "rate 1, 2" in labctl(f"{BENCH} --rate 2 --model n --slo ttft=1s --slo tpot=1s --dry-run").stdout
