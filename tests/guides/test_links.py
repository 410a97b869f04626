"""Links between the pages, and the pages that messages name."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def exists(path, anchor):
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
        if not exists(page.parent / file if file else page, anchor)
    ]
    assert broken == []


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "farm").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named and [page for page in named if not (ROOT / page).exists()] == []
