"""The one rule for whether an output may be written."""

import os

import pytest

import replaykit as rk
from replaykit import _outputs as outputs


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_text("mine")
    (tmp_path / "link").symlink_to("data")
    os.link("data/a.txt", "hard.txt")


def test_a_file_is_replaced_only_when_asked(tmp_path):
    with pytest.raises(FileExistsError, match=r"data/a\.txt already exists.*--overwrite"):
        outputs.check_file("data/a.txt", overwrite=False)
    with outputs.new_file("data/a.txt", overwrite=True) as temporary:
        temporary.write_text("new")
    assert (tmp_path / "data/a.txt").read_text() == "new"


@pytest.mark.parametrize("out", ["data/a.txt", "link/a.txt", "hard.txt", "data/../data/a.txt"])
def test_a_source_is_never_replaced_under_any_name(out):
    with pytest.raises(FileExistsError, match="which is being read"):
        outputs.check_file(out, overwrite=True, sources=["data/a.txt"])


def test_a_source_is_safe_inside_an_output_and_around_one():
    with pytest.raises(FileExistsError, match="being read"):
        outputs.check_file("data/a.txt", overwrite=True, sources=["link"])
    with pytest.raises(FileExistsError, match="being read"):
        outputs.check_folder("link", ["*"], overwrite=True, sources=["data/a.txt"])
    with pytest.raises(FileExistsError, match="being read"):
        outputs.check_in_folder(".", ["data"], overwrite=True, sources=["link/a.txt"])
    assert outputs.check_file("data/new.txt", overwrite=False, sources=["data"]).name == "new.txt"


def test_a_shared_folder_is_refused_only_for_the_names_that_are_written():
    assert outputs.check_in_folder("data", ["*.csv"], overwrite=False) == []
    with pytest.raises(FileExistsError, match=r"holds a\.txt.*--resume"):
        outputs.check_in_folder("data", ["*.txt"], overwrite=False, resumable=True)
    outputs.remove_all(outputs.check_in_folder(".", ["link"], overwrite=True))
    assert sorted(os.listdir()) == ["data", "hard.txt"] and os.listdir("data") == ["a.txt"]


def test_a_whole_folder_replaces_only_one_of_its_kind():
    with pytest.raises(FileExistsError, match=r"it holds a\.txt"):
        outputs.check_folder("data", outputs.BUFFER_FILES, overwrite=True)
    with outputs.new_folder("data", ["*.txt"], overwrite=True) as scratch:
        (scratch / "b.txt").touch()
    assert sorted(os.listdir()) == ["data", "hard.txt", "link"] and os.listdir("data") == ["b.txt"]


def test_a_buffers_folder_is_safe_from_its_own_save_and_while_it_is_written():
    with rk.ReplayBuffer(5, path="steps") as buffer:
        with pytest.raises(FileExistsError, match="part of a buffer's folder"):
            buffer.save("steps/manifest.json")
        with pytest.raises(OSError, match="has a writer"):
            outputs.check_folder("steps", outputs.BUFFER_FILES, overwrite=True)
    assert outputs.check_folder("steps", outputs.BUFFER_FILES, overwrite=True)


def test_what_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(FileExistsError), outputs.new_file("b.txt", overwrite=False) as temporary:
        temporary.write_text("ours")
        (tmp_path / "b.txt").write_text("theirs")
    assert (tmp_path / "b.txt").read_text() == "theirs"


def test_a_failed_write_leaves_no_new_folders():
    for output in (
        outputs.new_file("x/y/z", overwrite=False),
        outputs.new_folder("x/y/z", [], overwrite=False),
    ):
        with pytest.raises(OSError, match="cannot write x/y/z: No space left"), output:
            raise OSError(28, "a long\nmessage")
        assert not os.path.exists("x")
