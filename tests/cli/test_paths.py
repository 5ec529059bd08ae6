import re
from dataclasses import dataclass
from pathlib import Path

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


def test_no_command_takes_a_path_that_is_not_checked():
    bare = re.compile(r"^    \w+: .*\bPath\b.*\n    \"\"\"", re.M)  # a flag, with its help
    modules = Path(paths.__file__).parent.glob("*.py")
    assert [x.name for x in modules if bare.search(x.read_text("utf-8"))] == []
    assert bare.search('    out: Path | None = None\n    """Help."""')
