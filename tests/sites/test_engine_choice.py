import json

import pytest

from labctl.core.errors import InputError
from labctl.models import hub
from labctl.studies import dry_run
from tests.specs import parse_spec


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, file in (("base", "config.json"), ("peft", "adapter_config.json"), ("gguf", "adapter.gguf")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(json.dumps({"base_model_name_or_path": "base"}))


def server_of(**fields):
    return dry_run.describe(parse_spec({"gpu": "local", "rate": 1} | fields))["server"]


@pytest.mark.parametrize(
    ("fields", "engine"),
    [
        ({"model": "base"}, "llama.cpp"),
        ({"model": "base", "adapter": "gguf"}, "llama.cpp"),
        ({"model": "base", "adapter": "peft"}, "Triton"),
        ({"model": "peft", "set": {"quantization": "int4"}}, "Triton"),
    ],
)
def test_a_dry_run_names_the_engine_that_the_run_would_choose(folders, fields, engine):
    assert engine in server_of(**fields)
    assert " or " not in server_of(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"engine": "llamacpp"}, "cannot load an adapter in PEFT's format; pass --engine triton"),
        ({"set": {"ubatch_size": 64}}, "has no setting ubatch_size"),
    ],
)
def test_a_dry_run_refuses_what_that_engine_would(folders, fields, message):
    with pytest.raises(InputError, match=message):
        server_of(model="peft", **fields)


def test_a_config_has_a_smaller_limit_than_an_index_of_weights(tmp_path):
    for name in ("config.json", "model.safetensors.index.json"):
        (tmp_path / name).write_text("{}" + " " * (16 << 20))
    (tmp_path / "model.safetensors").touch()
    assert hub.find(str(tmp_path)).fetch_weights(["*.safetensors"]) == tmp_path
    with pytest.raises(InputError, match="over 16 MiB"):
        hub.config_in(tmp_path)
