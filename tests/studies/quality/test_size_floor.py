"""`size --min-agreement`."""

import json

from labctl.core.results import QualitySample
from labctl.serving.next_token import Prediction
from labctl.studies.quality.scores import Scores, write_scores
from labctl.studies.size.recommendation import sizing
from tests.studies.size.test_size import BRIEF, LENGTHS, searched


def scored(folder, gpu, price, wrong_every=None):
    run = searched(gpu, 50, price)
    run.spec["min_agreement"], run.path = 0.95, str(folder / gpu)
    run.quality = QualitySample(reference=["m", "h100", ""], method="token ids", fingerprint="", tokens=1000, texts=10)
    text = [Prediction("wrong" if wrong_every and n % wrong_every == 0 else str(n), {}) for n in range(100)]
    write_scores(folder / gpu, Scores([text] * 10, [text] * 10))
    return run


def test_a_variant_that_fails_or_was_not_scored_is_never_recommended(tmp_path):
    reference, close = scored(tmp_path, "h100", 4), scored(tmp_path, "a30", 3, wrong_every=50)
    far, unscored = scored(tmp_path, "l4", 2, wrong_every=10), scored(tmp_path, "t4", 1)
    unscored.quality = None
    found = sizing([reference, close, far, unscored])
    assert (found.recommended, found.best.quality.agreement) == ("a30", 0.98)
    assert [each.gpu for each in found.options if each.problem] == ["l4", "t4"]
    assert sizing([close, far]).recommended is None
    assert sizing([close, far], other_runs=[reference]).recommended == "a30"


def test_size_keeps_the_capacity_of_a_server_that_cannot_be_scored(labctl, serve):
    """The stand-in of known timings only streams."""
    options = f"{LENGTHS} {BRIEF} --min-agreement 0.9 --tokens 40"
    found = json.loads(labctl(f"size --model m --url {serve().url} {options}", status=1).stdout)
    (option,), (run,) = found["options"], found["runs"]
    assert run["capacity"]
    assert (found["recommended"], option["quality"]["passed"]) == (None, False)
    assert "gives no next token" in option["quality"]["problem"]
