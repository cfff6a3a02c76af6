"""The guard of users' files, alone and as `batch` and the copy from the share use it."""

import pytest

from labctl.core.errors import InputError
from labctl.files.atomic import checksum
from labctl.files.outputs import OutputFile
from labctl.lab.download import download_files
from tests.studies.batch.conftest import table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


def test_only_an_unchanged_file_of_labctl_is_replaced(path):
    path.write_text("mine")
    with pytest.raises(InputError, match=r"no record of writing it.*--force"):
        OutputFile(path)
    OutputFile(path, force=True).write("first")
    OutputFile(path).write("second")
    assert [each.name for each in path.parent.iterdir()] == ["out.csv"]
    path.write_text("second, edited")
    with pytest.raises(InputError, match="was edited"):
        OutputFile(path)


def test_a_read_only_file_or_a_folder_is_refused(path):
    OutputFile(path).write("first")
    path.chmod(0o444)
    with pytest.raises(InputError, match="is read-only"):
        OutputFile(path)
    with pytest.raises(InputError, match="is a folder"):
        OutputFile(path.parent, force=True)


def test_the_mode_and_a_link_are_kept(path):
    (target := path.with_name("target.csv")).touch(0o600)
    path.symlink_to(target.name)
    OutputFile(path, force=True).write("first")
    OutputFile(path).write("second")
    assert (path.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "second", 0o600)


@pytest.mark.parametrize("force", [False, True])
def test_a_file_that_appears_meanwhile_is_neither_replaced_nor_removed(path, force):
    output = OutputFile(path, force)
    path.write_text("mine")
    output.remove()
    output.write("answers")
    assert (path.read_text(), output.written.name, output.written.read_text()) == ("mine", "out-2.csv", "answers")


@pytest.mark.parametrize("name", ["out.csv", "out.html", "out.errors.csv", "out.warnings.csv"])
def test_batch_refuses_before_any_request(labctl, batch, echo, name):
    (labctl.folder / name).write_text("mine")
    assert name in batch("input\na\n", status=2).stderr
    assert (echo.bodies, (labctl.folder / name).read_text()) == ([], "mine")


def test_a_rerun_works_with_another_store_and_an_edit_meanwhile_is_kept(labctl, batch, echo):
    batch("input\na\n")
    echo.reply = lambda prompt, body: (labctl.folder / "out.csv").write_text("mine") and "new"
    assert "out-2.csv" in batch(None, "--model m --results other").stderr
    assert (table(labctl.folder / "out.csv"), table(labctl.folder / "out-2.csv")[1]) == ([["mine"]], ["a", "new"])


def test_failures_do_not_replace_good_answers(labctl, batch, echo):
    batch("input\na\nb\n")
    echo.reply = lambda prompt, body: (400, {})
    assert "still holds" in batch(None, "--model m --force", status=1).stderr
    echo.reply = lambda prompt, body: "new" if prompt == "a" else (400, {})
    batch(None, status=1)
    assert table(labctl.folder / "out.csv")[1:] == [["a", "a"], ["b", "b"]]
    assert table(labctl.folder / "out-2.csv")[1:] == [["a", "new"], ["b", ""]]


class FolderAsShare:
    def __init__(self, folder):
        self.folder = folder

    def checksums(self, paths):
        return {str(each.relative_to(self.folder)): checksum(each) for each in self.folder.rglob("*.*")}

    def get(self, targets):
        for name, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes((self.folder / name).read_bytes())


def test_the_copy_from_the_share_keeps_what_was_edited_in_a_run(tmp_path):
    (remote := tmp_path / "share/group/run").mkdir(parents=True)
    share, home = FolderAsShare(tmp_path / "share"), tmp_path / "store/group/run"
    for text in ("old", "new"):
        for name in ("manifest.json", "engine.log", "values.yaml"):
            (remote / name).write_text(text)
        download_files(share, tmp_path / "store")
        for each in home.glob("values*"):
            each.write_text("mine")
    download_files(share, tmp_path / "store")
    assert [(home / name).read_text() for name in ("manifest.json", "engine.log")] == ["new", "new"]
    assert sorted(each.read_text() for each in home.glob("values*")) == ["mine", "mine", "new"]
