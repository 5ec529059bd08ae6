from dataclasses import dataclass

import pytest
import tyro

from replaykit.cli import paths
from replaykit.cli._parse import parse


@dataclass
class Options:
    source: tyro.conf.Positional[paths.Existing]
    config: paths.ExistingFile | None = None
    picture: paths.NewFile | None = None
    run: paths.NewFolder | None = None


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()


def test_the_home_folder_is_expanded_and_nothing_is_created(tmp_path):
    options = parse(Options, ["~", "--config=~/file", "--picture=~/a/b.png", "--run=~/c/"], "x")
    assert options == Options(tmp_path, tmp_path / "file", tmp_path / "a/b.png", tmp_path / "c")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["absent"], "cannot read absent: there is no such file"),
        ([""], "a path is empty"),
        ([".", "--run", ""], "a path is empty"),
        ([".", "--config", "."], "it is a folder"),
        ([".", "--picture", "."], "it names a folder"),
        ([".", "--picture", "new/"], "it names a folder"),
        ([".", "--picture", "file/a/b.png"], "file is a file, not a folder"),
        ([".", "--run", "file"], "file is a file, not a folder"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(OSError, match=cause):
        parse(Options, arguments, "x")
