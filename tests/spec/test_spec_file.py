import pytest

from labctl.core.errors import InputError
from labctl.spec.spec_file import read_spec_file


def test_paths_are_taken_from_the_files_folder(tmp_path):
    (tmp_path / "s.yaml").write_text("Prompts: p.txt\nmodel: [./mine, org/name]\ntag: 2027-01-02\nseed:\n")
    expected = {"prompts": tmp_path / "p.txt", "model": [str(tmp_path / "mine"), "org/name"], "tag": "2027-01-02"}
    assert read_spec_file(tmp_path / "s.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate: 1\nRate: 2", "line 2: rate is given twice"),
        ("a: &a [1]\nb: *a", "aliases are not supported"),
        ("- rate", "must hold options"),
        ("rate: [1", "line 1"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("#" * (2 << 20), "over the limit of 1 MiB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_wrong_file_is_one_message(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_spec_file(tmp_path / "s.yaml")
