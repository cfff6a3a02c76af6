import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from labctl.checkpoints import folders
from labctl.checkpoints.checkpoint_layout import ADAPTER_CONFIG
from labctl.core.errors import InputError


def save(folder, **metrics):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    save_file({"w": np.zeros(1000)}, folder / "model.safetensors")
    if metrics:
        folders.annotate(folder, None, metrics)
    return folder


@pytest.fixture
def exp(labctl):
    """Written newest first, so that file times mislead. Step 2000 is half-written."""
    folder = labctl.folder / "exp"
    (save(folder / "checkpoint-2000") / "model.safetensors").open("r+b").truncate(500)
    for name, loss, accuracy in (("model_1000", 3, 0.5), ("checkpoint_900", 2, 0.6), ("actor_checkpoint_80", 1, 0.4)):
        save(folder / name, eval_loss=loss, accuracy=accuracy)
    save(folder / "checkpoint-7")
    return folder


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def test_order_is_by_step_and_a_half_written_one_is_never_picked(labctl, exp):
    listed = json.loads(labctl("checkpoints list exp --json").stdout)["checkpoints"]
    assert [(each["step"], bool(each["incomplete"])) for each in listed] == [
        (7, 0),
        (80, 0),
        (900, 0),
        (1000, 0),
        (2000, 1),
    ]
    assert "INCOMPLETE: model.safetensors is truncated" in labctl("checkpoints list exp").stdout
    assert labctl("checkpoints latest exp").stdout == "exp/model_1000\n"


@pytest.mark.parametrize(
    ("selector", "steps"),
    [
        ("best:eval_loss", ["80"]),
        ("best:accuracy", ["900"]),
        ("best:min:accuracy", ["80"]),
        ("all", ["7", "80", "900", "1000"]),
    ],
)
def test_a_command_takes_a_selector_as_its_model(labctl, exp, selector, steps):
    plan = json.loads(labctl(f"bench --model exp@{selector} --gpu local --rate 1 --dry-run --json").stdout)
    assert [run["model"].replace("-", "_").rpartition("_")[2] for run in plan["runs"]] == steps


def test_an_unknown_metric_lists_the_known_ones(labctl, exp):
    assert "they have accuracy, eval_loss" in labctl.refusal("estimate --model exp@best:bleu")
    assert "they have" in labctl.refusal("checkpoints prune exp --keep 1 --best bleu --yes")


def test_rounds(tmp_path):
    for name in ("a_round_2/checkpoint-50", "a_round_10/checkpoint-5", "a_round_2/checkpoint-9"):
        save(tmp_path / name)
    assert folders.expand([f"{tmp_path}@latest", f"{tmp_path}/a@round:2"]) == [
        f"{tmp_path}/a_round_10/checkpoint-5",
        f"{tmp_path}/a_round_2/checkpoint-50",
    ]
    save(tmp_path / "b_round_1" / "checkpoint-1")
    with pytest.raises(InputError, match="the experiments a, b"):
        folders.expand([f"{tmp_path}@latest"])


def test_the_trainers_own_state_gives_metrics_and_tells_a_save_that_is_under_way(tmp_path):
    log = [{"step": 1, "eval_loss": 9}, {"step": 2, "eval_loss": 4, "eval_runtime": 1}]
    (save(tmp_path / "checkpoint-2") / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    save(tmp_path / "checkpoint-3")
    (save(tmp_path / "model_4") / "model.safetensors").rename(tmp_path / "model_4" / "model-00001-of-00002.safetensors")
    whole, *others = folders.find(tmp_path)
    assert (whole.metrics, whole.incomplete, all(each.incomplete for each in others)) == ({"eval_loss": 4}, None, True)


def test_annotate_adds_to_what_is_there(labctl, exp):
    labctl("checkpoints annotate exp --round 3 --metric bleu=31.5")
    info = json.loads((exp / "model_1000" / "checkpoint_info.json").read_text())
    assert (info["round"], info["metrics"]) == (3, {"eval_loss": 3, "accuracy": 0.5, "bleu": 31.5})
    assert labctl("checkpoints annotate exp@round:3").stdout == "exp/model_1000/checkpoint_info.json\n"


def test_prune_deletes_only_when_told_and_spares_the_newest_the_best_and_the_half_written(labctl, exp):
    save(exp / "checkpoint-8")
    before = names(exp)
    assert "would free 0.0 MB in 1 checkpoint" in labctl("checkpoints prune exp --keep 1").stdout
    assert names(exp) == before
    labctl("checkpoints prune exp --keep 1 --best eval_loss --yes")
    assert names(exp) == ["actor_checkpoint_80", "checkpoint-2000", "checkpoint-8", "checkpoint_900", "model_1000"]


def test_prune_follows_no_link_and_breaks_none(labctl):
    outside, exp = save(labctl.folder / "outside" / "checkpoint-1"), labctl.folder / "exp"
    (save(exp / "checkpoint-2") / "data").symlink_to(outside)
    (exp / "checkpoint-1").symlink_to(outside)
    (exp / "exp_round_1").symlink_to(outside.parent)
    (exp / "best").symlink_to(save(exp / "checkpoint-3"))
    save(exp / "exp_round_2" / "checkpoint-4")
    assert json.loads(labctl("checkpoints prune exp --keep 1 --yes --json").stdout)["paths"] == ["exp/checkpoint-2"]
    assert names(outside) == ["config.json", "model.safetensors"]


def test_an_adapter_on_the_hub_cannot_name_a_folder_here_as_its_base(labctl, hub):
    hub.repositories["org/lora"] = {
        ADAPTER_CONFIG: json.dumps({"base_model_name_or_path": str(labctl.folder)}).encode()
    }
    assert "names no model on the hub" in labctl.refusal("serve --model org/lora --gpu local")


def test_an_annotation_does_not_send_the_weights_to_the_cluster_again(labctl, exp):
    def copies():
        rendered = json.loads(labctl("bench --model exp@latest --gpu l4 --rate 1 --dry-run --json").stdout)
        return list(json.loads(rendered["metadata"]["annotations"]["labctl.dev/spec"])["copies"].values())

    before = copies()
    labctl("checkpoints annotate exp --metric mine=1")
    after = copies()
    assert (after[0] == before[0], after == before, after[1].endswith("checkpoint_info.json")) == (True, False, True)
