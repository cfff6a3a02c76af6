import pytest

from labctl.core.errors import InputError
from labctl.core.matching import check_expected, matches


@pytest.mark.parametrize(
    ("rule", "expected", "right", "wrong"),
    [
        ("exact", "Paris", [" paris. "], ["It is Paris", ""]),
        ("contains", "Paris", ["The capital of France is Paris.", "**paris**"], ["A Parisian", ""]),
        ("contains", "no", ["No, it is not"], ["I know"]),
        ("contains", "5", ["It is 5.", "5, I think"], ["15", "2.5", "5.5", "5,000"]),
        ("contains", "北京", ["中国的首都是北京。"], ["上海"]),
        ("number", "1200", ["3 × 400 = $1,200.00", "1200."], ["1200 or 13", "-1200", "none", "12,00"]),
        ("number", "-4", ["It is −4 degrees", "-$4"], ["3-4", "4"]),
        ("number", "Half of 1 is\n#### 0.5", ["about .5", "0.50"], ["5"]),
        ("choice", "B", ["b", "(B)", "B. A cat", "A is wrong. The answer is **B**", "I think B"], ["A or B", "Bob"]),
        ("choice", "a", ["A", "A) Paris", "Answer: A", "A is correct"], ["A cat", "A) x\nB) y", "Answer: A or B"]),
    ],
)
def test_a_rule_accepts_right_answers_only(rule, expected, right, wrong):
    assert [each for each in right + wrong if matches(rule, each, expected)] == right


@pytest.mark.parametrize("rule", ["number", "choice"])
def test_an_expected_answer_that_nothing_could_match_is_refused(rule):
    with pytest.raises(InputError, match=f"row 3: --match {rule} needs"):
        check_expected(rule, "Paris", "row 3")
