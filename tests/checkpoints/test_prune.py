"""`checkpoints prune` deletes only what it fully understands, and no metric's direction is guessed."""

import json

import pytest

from labctl.checkpoints import folders, metric_direction, protection, pruning
from labctl.core.errors import InputError
from tests.checkpoints.test_checkpoints import names, save


@pytest.fixture
def exp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs" / "exp"


def series(folder, count=4, prefix="checkpoint-"):
    return [save(folder / f"{prefix}{step}") for step in range(1, count + 1)]


def train(folder, metric, values, pick=None):
    """As the Trainer does, each state has the history and the best checkpoint up to its own step."""
    for step, path in enumerate(series(folder, len(values)), 1):
        state = {"log_history": [{"step": at, metric: value} for at, value in enumerate(values[:step], 1)]}
        if pick:
            best = pick(values[:step])
            state |= {"best_metric": best, "best_model_checkpoint": f"/moved/checkpoint-{values.index(best) + 1}"}
        (path / "trainer_state.json").write_text(json.dumps(state))


def deleted(folder, *best):
    """What --keep 1 --incomplete would delete."""
    found = folders.find(folder)
    rankings = pruning.rankings(best, found, "exp")
    kept = pruning.reasons_to_keep(found, 1, rankings, True, protection.not_understood(found))
    kept = protection.add_referenced(kept, found, folder)
    return [each.path.removeprefix(f"{folder}/") for each in found if each.path not in kept]


LAYOUTS = {
    "fsdp": "pytorch_model_fsdp_0/__0_0.distcp optimizer_0/__0_0.distcp scheduler.pt trainer_state.json",
    "distcp": "__0_0.distcp .metadata",
    "fsdp by rank": "config.json pytorch_model_fsdp_0_rank0.bin",
    "accelerate": "model.safetensors optimizer.bin random_states_0.pkl",
    "deepspeed": "config.json global_step1/mp_rank_00_model_states.pt latest zero_to_fp32.py",
    "deepspeed with a placeholder": "config.json model.safetensors global_step1/mp_rank_00_model_states.pt",
    "verl": "actor/model_world_size_2_rank_0.pt data.pt",
    "lightning": "last.ckpt",
    "megatron": "mp_rank_00/model_optim_rng.pt",
    "orbax": "_CHECKPOINT_METADATA params/manifest.ocdbt",
    "flax": "config.json flax_model.msgpack",
    "optimizer only": "config.json optimizer.pt",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unknown_layout_is_not_incomplete_and_does_not_count_as_the_newest(exp, layout):
    for step in (0, 9):
        for name in LAYOUTS[layout].split():
            (file := exp / f"checkpoint-{step}" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text("{}")
    series(exp, 2)
    last = folders.find(exp)[-1]
    assert (last.incomplete, bool(last.unknown_layout)) == (None, True)
    assert deleted(exp) == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
        ("pytorch_model.bin", b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19."),
        ("pytorch_model.bin", b"PK\x03\x04 a second copy, cut short"),
        ("notes.txt", b"mine"),
        ("export.gguf", b"GGUF"),
        ("trainer_state.json", b"{"),
        ("checkpoint_info.json", b"{"),
    ],
)
def test_a_file_that_is_not_understood_keeps_its_checkpoint(exp, name, content):
    paths = series(exp, 3)
    (paths[2] / "trainer_state.json").write_text("{}")
    (paths[0] / name).write_bytes(content)
    assert deleted(exp) == ["checkpoint-2"]


def test_only_proof_of_a_half_written_save_lets_incomplete_delete(exp):
    train(exp, "eval_loss", [1])
    (exp / "checkpoint-2").mkdir()
    (weights := save(exp / "checkpoint-3") / "model.safetensors").write_bytes(weights.read_bytes()[:500])
    (save(exp / "checkpoint-4") / "model.safetensors").rename(exp / "checkpoint-4/model-00001-of-00002.safetensors")
    save(exp / "checkpoint-5")  # A final save_model() writes no trainer state.
    assert deleted(exp) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]


def test_the_trainers_best_is_kept_although_another_metric_is_asked_for(exp):
    train(exp, "eval_loss", [3, 1, 2, 2], min)
    assert deleted(exp, "max:eval_loss") == ["checkpoint-3"]


def test_the_state_in_the_output_folder_counts_too(exp):
    series(exp)
    (exp / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": "out\\checkpoint-2"}))
    assert deleted(exp) == ["checkpoint-1", "checkpoint-3"]


@pytest.mark.parametrize(
    ("metric", "direction"),
    [
        ("eval_cross_entropy", "min"),
        ("eval_wiki_loss", "min"),
        ("val/ppl", "min"),
        ("eval_rougeL", "max"),
        ("pass@1", "max"),
        ("eval_neg_loss", None),
        ("eval_error_detection_score", None),
        ("eval_entropy", None),
    ],
)
def test_only_a_well_known_name_has_a_direction(metric, direction):
    assert metric_direction.infer(metric, []).direction == direction


@pytest.mark.parametrize(("pick", "step"), [(min, 2), (max, 3)])
def test_the_trainer_state_shows_the_direction(exp, pick, step):
    train(exp, "eval_custom", [2, 1, 4, 3], pick)
    assert folders.expand([f"{exp}@best:eval_custom"]) == [f"{exp}/checkpoint-{step}"]


@pytest.mark.parametrize(("metric", "pick"), [("eval_custom", None), ("eval_wer", max)])
def test_an_uncertain_direction_is_asked_for_or_both_ends_are_kept(exp, metric, pick):
    train(exp, metric, [2, 1, 4, 3], pick)
    with pytest.raises(InputError, match=f"@best:min:{metric} or "):
        folders.expand([f"{exp}@best:{metric}"])
    with pytest.raises(InputError, match=f"--best min:{metric} or --best max:{metric}"):
        deleted(exp, metric)
    assert deleted(exp) == ["checkpoint-1"]


@pytest.mark.parametrize("place", ["runs/best", "runs/other/init", "deploy/current/weights", "best"])
@pytest.mark.parametrize("inside", ["", "model.safetensors", "link"])
def test_the_target_of_a_nearby_link_is_kept(exp, tmp_path, place, inside):
    target = series(exp)[1]
    (target / "link").symlink_to(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).symlink_to(target / inside)
    assert deleted(exp) == ["checkpoint-1", "checkpoint-3"]


def test_what_a_kept_checkpoint_depends_on_is_kept(exp):
    first, second, third, _, last = series(exp, 5)
    (last / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "runs/exp/checkpoint-3"}))
    (third / "tokenizer.json").symlink_to(second / "config.json")
    (exp / "checkpoint-4" / "tokenizer.json").symlink_to(first / "config.json")
    assert deleted(exp) == ["checkpoint-1", "checkpoint-4"]


def test_each_series_keeps_its_own_newest(exp):
    series(exp, 3)
    series(exp, 2, "actor_checkpoint_")
    series(exp / "exp", 1)
    assert deleted(exp) == ["actor_checkpoint_1", "checkpoint-1", "checkpoint-2"]


def test_a_new_training_in_an_old_folder_is_kept(exp):
    for path, loss in zip(series(exp, 3), (0.7, 0.9, 0.9), strict=True):
        (path / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 1, "loss": loss}]}))
    assert deleted(exp) == ["checkpoint-2"]


def test_the_commands_show_the_direction_and_what_is_kept(labctl):
    train(exp := labctl.folder / "exp", "eval_cross_entropy", [3, 1, 2])
    direction = "eval_cross_entropy: lower is better (min, a well-known metric)."
    picked = labctl("bench --model exp@best:eval_cross_entropy --gpu local --rate 1 --dry-run --json")
    assert f"{direction} The best is exp/checkpoint-2, with 1." in picked.stderr
    assert labctl("checkpoints prune exp --keep 1").stdout.splitlines()[:4] == [
        direction,
        "keep    exp/checkpoint-2: lowest eval_cross_entropy (1)",
        "keep    exp/checkpoint-3: among the newest 1 of checkpoint-N",
        "delete  exp/checkpoint-1 (0.0 MB)",
    ]
    result = json.loads(labctl("checkpoints prune exp --keep 1 --yes --json").stdout)
    assert result["metrics"] == [{"metric": "eval_cross_entropy", "direction": "min", "source": "name"}]
    assert [each["path"] for each in result["kept"]] == ["exp/checkpoint-2", "exp/checkpoint-3"]
    assert names(exp) == ["checkpoint-2", "checkpoint-3"]


def test_weights_under_another_name_can_be_picked_but_are_not_pruned(exp):
    for path in series(exp, 2):
        (path / "model.safetensors").rename(path / "model.fp16.safetensors")
    assert (folders.expand([f"{exp}@latest"]), deleted(exp)) == ([f"{exp}/checkpoint-2"], [])
