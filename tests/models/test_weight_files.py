import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from pytest import approx

from labctl.core.gpus import CARDS
from labctl.models import hub
from labctl.models.architecture import shape_of
from labctl.models.memory import MemoryModel
from tests.small_models import CONFIGS, MODEL

SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
# The size of Qwen3-8B in 16 bits.
BYTES = 16.38e9


def weight_bytes(stored_bytes, **config):
    return MemoryModel(shape_of(CONFIGS["Qwen/Qwen3-8B"] | config, int(stored_bytes)), CARDS["l4"], {}).weight_bytes


def test_a_folder_is_measured_by_its_shards_or_else_by_their_index(tmp_path):
    (tmp_path / SHARDS[0]).write_bytes(bytes(5000))
    (tmp_path / "consolidated.safetensors").write_bytes(bytes(9000))
    assert hub.stored_bytes(str(tmp_path)) is None
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 8000}}))
    (tmp_path / SHARDS[1]).write_text("version https://git-lfs.github.com/spec/v1")
    assert hub.stored_bytes(str(tmp_path)) == 8000
    (tmp_path / SHARDS[1]).write_bytes(bytes(4000))
    assert hub.stored_bytes(str(tmp_path)) == 9000


def test_the_hub_lists_the_sizes():
    assert hub.stored_bytes(MODEL) == approx(2 * 134.5e6, rel=0.001)


def test_a_hub_that_is_down_or_not_to_be_asked_gives_no_size(monkeypatch):
    def listing(name, **_):
        if name == "org/down":
            raise TimeoutError
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file, size=5000) for file in SHARDS])

    monkeypatch.setattr(huggingface_hub, "model_info", listing)
    assert (hub.stored_bytes("org/up"), hub.stored_bytes("org/down")) == (10_000, None)
    assert hub.stored_bytes("org/up", ask_hub=False) is None


@pytest.mark.parametrize(
    ("stored_bytes", "config", "loaded_bytes"),
    [
        pytest.param(0.7 * BYTES, {}, 0.7 * BYTES, id="smaller than the config says"),
        pytest.param(1.2 * BYTES, {}, 1.2 * BYTES, id="larger"),
        pytest.param(2 * BYTES, {}, BYTES, id="32-bit files"),
        pytest.param(BYTES + 4e8, {"num_nextn_predict_layers": 1}, BYTES, id="a layer for speculative decoding"),
        pytest.param(BYTES, {"tie_word_embeddings": True}, BYTES - 2 * 151936 * 4096, id="a copy of tied embeddings"),
        pytest.param(BYTES + 1e9, {"audio_config": {"d_model": 8}}, BYTES + 1e9, id="an encoder of unknown size"),
    ],
)
def test_the_files_decide_the_size_without_what_vllm_does_not_load(stored_bytes, config, loaded_bytes):
    assert weight_bytes(stored_bytes, **config) == approx(loaded_bytes, rel=0.001)
