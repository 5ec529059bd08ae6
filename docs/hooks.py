"""MkDocs hooks that bring in what the manual links to outside docs/, such as the README."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add a page for each such file. A program is shown as its source."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    linked = {
        (page.parent / link).resolve()
        for page in pages
        for link in LINK.findall(page.read_text("utf-8"))
    }
    for path in {*ROOT.glob("*.md"), *linked}:
        if path.is_file() and not path.is_relative_to(ROOT / "docs"):
            text, listed = path.read_text("utf-8"), InclusionLevel.INCLUDED
            if path.suffix == ".md":
                text = _relinked(text, ROOT)
            else:
                text = f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{text}````\n"
                listed = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _name(path), content=text, inclusion=listed))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    page.meta["search"] = {"boost": _weight(page.file)}
    is_manual = not page.file.generated_by and "/" not in page.file.src_uri
    return _relinked(markdown, ROOT / "docs") if is_manual else markdown


def _weight(file: File) -> float:
    """How much a page counts in a search, which should find the guides and the buffers first."""
    if file.src_uri.startswith("api/") or file.inclusion is InclusionLevel.NOT_IN_NAV:
        return 0.6 if file.name == "replaykit" else 0.3
    return 3 if file.name == "buffers" else 1


def _relinked(text: str, folder: Path) -> str:
    """`text` with its links, which start from `folder`, leading to the site's pages."""

    def relink(link: re.Match[str]) -> str:
        path = (folder / link[0]).resolve()
        return _name(path) if path.is_file() else link[0]

    return LINK.sub(relink, text)


def _name(path: Path) -> str:
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    name = path.relative_to(ROOT).as_posix()
    return "index.md" if name == "README.md" else name.removesuffix(".md") + ".md"
