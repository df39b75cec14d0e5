"""The guides' code runs, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("guide", ["training", "sizes", "attacks", "testing", "explain"])
def test_a_guides_code_runs_in_order(guide, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{guide}.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    names = {}
    exec("\n".join(blocks), names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [link for link in re.findall(r"\]\(([^):]+)\)", prose) if not leads_somewhere(page, link)] == []
