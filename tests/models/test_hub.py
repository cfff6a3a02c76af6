import json
import shutil

import huggingface_hub
import pytest

from labctl.core.errors import InputError, LabError
from labctl.core.messages import user
from labctl.core.request_kinds import DEFAULT_KIND
from labctl.models import hub as hubs
from labctl.models import lora
from labctl.models.hub import TOKENIZER_FILES
from labctl.workload.tokenizer import Tokenizer
from tests.small_models import CONFIGS, MODEL


def test_a_snapshot_without_weights_does_not_stand_in_for_a_hub_that_is_down(tmp_path, monkeypatch):
    def down(*_, **__):
        raise TimeoutError("no answer")

    monkeypatch.setattr(huggingface_hub, "model_info", down)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--org--m" / "snapshots" / "c0ffee").mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    with pytest.raises(LabError, match="from the hub: no answer"):
        lora.resolve("org/m", None).fetch_weights()
    (snapshot / "model.safetensors").touch()
    lora.resolve("org/m", None).fetch_weights()


def test_every_shard_of_the_index_is_needed(tmp_path):
    shards = {"a": "model-1.safetensors", "b": "head.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / shards["a"]).touch()
    with pytest.raises(InputError, match=r"has no head\.safetensors"):
        lora.resolve(str(tmp_path), None).fetch_weights()


def test_a_quantisation_in_a_separate_config_file_counts(labctl, hub):
    files = {"config.json": CONFIGS["Qwen/Qwen3-8B"], "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}
    hub.repositories["org/m"] = {name: json.dumps(content).encode() for name, content in files.items()}
    for _ in ("from the hub", "from the cache"):
        (found,) = json.loads(labctl("estimate --model org/m --json").stdout)["models"]
        assert found["weights_gib"] == pytest.approx(8.8, abs=0.1)


def test_a_template_that_marks_the_assistants_text_is_read(tmp_path):
    shutil.copy(hubs.find(MODEL).fetch(TOKENIZER_FILES) / TOKENIZER_FILES[0], tmp_path)
    (tmp_path / TOKENIZER_FILES[2]).write_text("{{ messages[0].content }} {%- generation %} two {%- endgeneration -%} ")
    assert Tokenizer("m", tmp_path).count_prompt([user("one")], DEFAULT_KIND) == 2
