"""Whatever a user's file holds, it is read or refused with a message."""

import contextlib
import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from labctl.checkpoints import folders
from labctl.checkpoints.selectors import INFO
from labctl.core.errors import InputError
from labctl.files.table_reader import TableFile
from labctl.files.table_writer import write_sheet
from labctl.lab.lab_file import read_lab
from labctl.spec.spec_file import read_spec_file
from labctl.studies.batch import Batch
from labctl.studies.batch.batch_input import BatchInput, read_models, take_snapshot
from labctl.studies.batch.request_file import RequestEncoder
from labctl.studies.estimate import estimator
from labctl.studies.study_table import STUDIES
from labctl.workload.prompts_file import PromptReader, read_prompts
from labctl.workload.trace_file import read_trace
from tests.small_models import CONFIGS
from tests.specs import parse_spec

FIELDS = sorted({name for study in STUDIES.values() for name in study.fields})
many = settings(max_examples=int(os.environ.get("LABCTL_TEST_EXAMPLES", 50)), suppress_health_check=list(HealthCheck))
SCRAPS = [
    b"",
    b",",
    b";",
    b'"',
    b"\n",
    b"\r",
    b"\t",
    b"[",
    b"]",
    b"{",
    b"}",
    b":",
    b"-",
    b"- ",
    b"!!",
    b"? ",
    b"&a",
    b"\xff",
    b"\0",
]
SCRAPS += [b"1e999", b".nan", b"null", b"true", b"9" * 5000, b"\\ud800", b"[" * 2000, b"0", "²٣".encode()]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["1s", "a=1", "{", "l4"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["low", "high", "ttft", "bits", ""]), inner, max_size=3)
    ),
    max_leaves=5,
)


def read_spec(path):
    parse_spec({}, read_spec_file(path))


def read_sheet(path):
    encoder = RequestEncoder(Batch.parse({"model": "m", "url": "localhost:1"}))
    take_snapshot(BatchInput(TableFile(path), "input"), path.parent, encoder)


READERS = [
    (
        read_lab,
        "lab.yaml",
        "provider: existing\ncontext: c\nstorage: {nfs: 'h:/p'}\ngpus:\n  l4: {node_selector: {a: b}, price: 1}\n",
    ),
    (read_spec, "spec.yaml", "model: [m]\ngpu: local\nrate: [1, 2]\nslo: {ttft: 1s}\ntokenizer: ./t\nset: {a: 1}\n"),
    (read_prompts, "p.jsonl", '{"text": "a", "output_length": 3}\n{"messages": [{"role": "user", "content": "b"}]}\n'),
    (read_prompts, "p.csv", 'id,prompt,max_tokens\n1,"a, b",3\n'),
    (read_trace, "t.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n1/31/2027 10:00:01,5,6\n2027-01-31 10:00:02,7,8\n"),
    (read_trace, "t.jsonl", '{"timestamp": 1.5, "input_length": 5, "output_length": 6, "hash_ids": [1, 2]}\n'),
    (read_models, "models.txt", "a/b # first\nc\n"),
    (read_sheet, "in.csv", 'title\nid,input\n1,"a\nb"\n'),
    (read_sheet, "in.jsonl", '{"input": "a", "n": 1.5}\n{"input": ["b"]}\n'),
]


def damaged(data, content):
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, 9999)) % (len(content) + 1)
        content = content[:at] + data.draw(st.sampled_from(SCRAPS)) + content[at + data.draw(st.integers(0, 6)) :]
    return content


@pytest.mark.parametrize(("read", "name", "text"), READERS, ids=[name for _, name, _ in READERS])
@many
@given(st.data())
def test_a_damaged_file(tmp_path, read, name, text, data):
    (path := tmp_path / name).write_text(text)
    read(path)
    path.write_bytes(damaged(data, text.encode()))
    with contextlib.suppress(InputError):
        read(path)


@many
@given(st.data())
def test_a_damaged_workbook(tmp_path, data):
    write_sheet(path := tmp_path / "in.xlsx", ["input"], [["a"]], untrusted_columns=0)
    read_sheet(path)
    path.write_bytes(damaged(data, path.read_bytes()))
    with contextlib.suppress(InputError):
        read_sheet(path)


@many
@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2))
def test_any_value_in_a_spec_file(tmp_path, fields):
    (path := tmp_path / "spec.yaml").write_text(json.dumps({"model": "m", "gpu": "l4", "rate": 1} | fields))
    with contextlib.suppress(InputError):
        assert parse_spec({}, read_spec_file(path)).model


@many
@given(st.data())
def test_any_value_in_a_models_config(tmp_path, data):
    config = CONFIGS[data.draw(st.sampled_from(list(CONFIGS)))]
    names = st.sampled_from(
        [*config, "text_config", "quantization_config", "layer_types", "sliding_window", "model_type"]
    )
    (tmp_path / "config.json").write_text(json.dumps(config | data.draw(st.dictionaries(names, VALUES, max_size=2))))
    spec = parse_spec({"study": "estimate", "model": str(tmp_path), "gpu": "b200"})
    with contextlib.suppress(InputError):
        assert estimator.estimate(spec, str(tmp_path), estimator.gpus.CARDS).weights_gib > 0


@many
@given(st.sampled_from([INFO, "trainer_state.json", "model.index.json"]), VALUES)
def test_any_value_in_a_checkpoint(tmp_path, name, value):
    (folder := tmp_path / "checkpoint-1").mkdir(exist_ok=True)
    for file in ("model.gguf", name):
        (folder / file).write_text(json.dumps(dict.fromkeys(("metrics", "round", "log_history", "weight_map"), value)))
    assert folders.find(tmp_path)[0].step == 1


@many
@given(
    st.lists(
        st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=2, max_size=2), max_size=3
    ),
    st.sampled_from([".csv", ".tsv", ".jsonl"]),
)
def test_any_cells_survive_being_written_and_read(tmp_path, rows, kind):
    rows = [[f"id {number}", *cells] for number, cells in enumerate([["", "x"], *rows])]
    write_sheet(path := tmp_path / f"in{kind}", ["id", "input", "note"], rows, untrusted_columns=0)
    with TableFile(path).opened(PromptReader("input").expected_header) as contents:
        assert list(contents.rows) == rows
