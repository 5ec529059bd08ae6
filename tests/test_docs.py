"""The code in the README and the docs runs, and the site that is built from them is whole."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.atari_chart import first_table
from replaykit import cli
from replaykit.agents.compare.human import ATARI_5, atari_5

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page, fence="python"):
    """The blocks with this fence. `py` marks one that needs Ray, or an environment of its own."""
    return "\n".join(re.findall(rf"^```{fence}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    names = runpy.run_path("page.py", run_name="__main__")
    assert any(not name.startswith("__") for name in names)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built strictly, so a dead link or anchor, or a page outside the navigation, fails."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


def test_the_site_can_be_searched_and_loads_nothing_from_other_hosts(site):
    assert "update_priorities" in (site / "search/search_index.json").read_text("utf-8")
    outside = r"""(?:\bsrc=|<link[^>]*href=|url\(|@import )["']?(?:https?:)?//"""
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert len(files) > len(PAGES)
    assert [path.name for path in files if re.search(outside, path.read_text("utf-8"))] == []


def test_the_reference_describes_all_that_the_public_packages_export(site):
    for page in (ROOT / "docs/api").glob("*.md"):
        names = ["replaykit", "replaykit.buffers"]
        packages = names if page.stem == "replaykit" else [f"replaykit.{page.stem}"]
        exported = {name for x in packages for name in importlib.import_module(x).__all__}
        html = (site / "api" / f"{page.stem}.html").read_text("utf-8")
        described = {x for path in re.findall(r'<h2 id="([\w.]+)"', html) for x in path.split(".")}
        assert exported - described == set(), page.name


def test_each_estimate_of_atari_5_follows_from_the_scores_beside_it():
    rows = first_table()
    assert len(rows) > 1
    for name, (*scores, estimate) in rows.items():
        assert round(atari_5(dict(zip(ATARI_5, scores, strict=True)))) == estimate, name


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_reference_has_the_flags_of_each_command(command, capsys):
    before = ["dqn", "--env", "CartPole-v1"] if command in ("train", "tune") else []
    with pytest.raises(SystemExit):
        cli.main([command, *before, "--help"])
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    usage = re.search(rf"^replaykit {command} .*(\n .*)*", page, re.M)[0]
    listed, real = (
        set(re.findall(r"--(?:no-)?([a-z][\w-]+)", text)) - {"help"}
        for text in (usage, capsys.readouterr().out)
    )
    assert listed <= real if "--SETTING" in usage else listed == real
