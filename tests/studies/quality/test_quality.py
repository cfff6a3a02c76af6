import contextlib
import json
import math
import random

import pytest

from labctl.core.request_kinds import DEFAULT_KIND
from labctl.studies.quality.options import DEFAULT_TOKENS
from labctl.studies.quality.sample import choose_passages, read_texts
from tests.standins.language_model import LanguageModel


@pytest.fixture
def quality(labctl):
    """Compares stand-in models, which are given by their names, and returns the variants of the JSON."""

    def run(options="", status=0, **models):
        with contextlib.ExitStack() as stack:
            urls = " ".join(f"--url {name}={stack.enter_context(each).url}" for name, each in models.items())
            tokens = "" if "--tokens" in options else "--tokens 60"
            result = labctl(f"quality --model m {urls} {tokens} {options} --json", status=status)
        return json.loads(result.stdout)["variants"]

    return run


def test_variants_are_compared_with_the_first_and_reported(labctl, quality):
    models = {"ref": LanguageModel(), "copy": LanguageModel(logprobs=False), "bad": LanguageModel(differs=0.3)}
    ref, copy, bad = quality("--tokens 300 --min-agreement 0.9", status=1, **models)
    assert [(each["tokens"], each["passed"]) for each in (ref, copy, bad)] == [(300, True), (300, True), (300, False)]
    assert (ref["agreement"], ref["divergence"], copy["agreement"], copy["divergence"]) == (1, 0, 1, None)
    assert bad["agreement_interval"][0] < 0.7 < bad["agreement_interval"][1]
    assert bad["divergence"] == pytest.approx((1 - bad["agreement"]) * 0.3 * math.log(2))

    labctl("report -o report.md")
    page = (labctl.folder / "report.md").read_text()
    assert "Failed --min-agreement 0.9: bad." in page
    assert "cannot tell copy from the noise floor" in page
    (alone,) = json.loads(labctl("report --gpu bad --json").stdout)["quality"][0]["variants"]
    assert (alone["agreement"], alone["passed"]) == (None, False)


@pytest.mark.parametrize(
    ("token", "reason"), [(lambda: str(random.random()), "noise"), (lambda: "x", "same token")], ids=["random", "fixed"]
)
def test_a_server_without_a_real_model_never_agrees(quality, token, reason):
    ref, other = quality("--min-agreement 0.5", status=1, a=LanguageModel(token=token), b=LanguageModel(token=token))
    assert reason in ref["problem"]
    assert (ref["passed"], other["passed"], other["agreement"]) == (False, False, None)


def test_another_tokenizer_is_refused(quality):
    _, other = quality(status=2, a=LanguageModel(), b=LanguageModel(count=lambda text: len(text.split())))
    assert (other["agreement"], other["other_tokenizer"]) == (None, True)


def test_servers_without_completions_are_compared_only_with_each_other(quality):
    chat_only = {name: LanguageModel(completions=False) for name in "ac"}
    _, mixed, same = quality(status=1, a=chat_only["a"], b=LanguageModel(), c=chat_only["c"])
    assert (mixed["agreement"], same["agreement"]) == (None, 1)


def test_accuracy_is_compared_row_by_row_even_across_tokenizers(labctl, quality):
    rows = "".join(f"What follows {number} in a count,{number + 1}\n" for number in range(40))
    (labctl.folder / "quiz.csv").write_text(f"input,system\n{rows}")

    def knowing(limit):
        return lambda question: f"It is {min(limit, int(question.split()[2]) + 1)}."

    a, b = LanguageModel(answer=knowing(40)), LanguageModel(answer=knowing(30), count=lambda text: len(text.split()))
    ref, other = quality("--prompts quiz.csv --expected system --match number", a=a, b=b)
    assert (ref["accuracy"], other["accuracy"], other["accuracy_difference"]) == (1, 0.75, -0.25)
    assert other["accuracy_difference_interval"][1] < 0
    assert other["agreement"] is None
    assert {len(body["messages"]) for body in a.bodies if "messages" in body} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("quality --prompts p.csv --expected truth", "no column named truth"),
        ("quality --prompts p.csv --expected label --match number", "needs a number"),
        ("quality --match number", "--match needs --expected"),
        ("size --slo ttft=1s --tokens 100", "--tokens needs --min-agreement"),
    ],
)
def test_wrong_input_is_refused_before_any_request(labctl, options, message):
    (labctl.folder / "p.csv").write_text("input,label\nWhere is it,Paris\n")
    with LanguageModel() as model:
        assert message in labctl.refusal(f"{options} --model m --url {model.url}")
    assert not model.bodies


def test_the_built_in_texts_fill_the_default_sample_even_as_words():
    texts = read_texts(None, "utf-8")
    passages = choose_passages(texts, DEFAULT_TOKENS, None, DEFAULT_KIND, 256)
    assert sum(len(each.tokens) for each in passages) == DEFAULT_TOKENS
    assert all(text.answer.startswith("".join(each.tokens)) for text, each in zip(texts, passages, strict=False))


def test_a_context_that_prompts_share_is_scored_once(tmp_path):
    (path := tmp_path / "p.txt").write_text(
        "".join(f"Please classify this review: {n} stars today\n" for n in range(9))
    )
    passages = choose_passages(read_texts(path, "utf-8"), 1000, None, DEFAULT_KIND, 256)
    contexts = [each.context(position) for each in passages for position in range(len(each.tokens))]
    assert len(contexts) == len(set(contexts)) == 5 + 9 * 2


def test_a_row_is_scored_on_its_answer_or_else_on_its_prompt(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Good day"}]
    rows = [{"messages": chat}, {"prompt": "Bye", "output": "See you"}, {"prompt": "No answer here"}]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    passages = choose_passages(read_texts(path, "utf-8"), 100, None, DEFAULT_KIND, 256)
    assert sorted((each.context(0), each.tokens) for each in passages) == [
        ("Bye\n\n", ["See", " you"]),
        ("Hi\n\n", ["Good", " day"]),
        ("No", [" answer", " here"]),
    ]
