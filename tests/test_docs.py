"""The Python in the manual runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
SNIPPETS = {
    page.name: "\n".join(found)
    for page, text in PAGES.items()
    if (found := re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_a_pages_snippets_run_as_one_program(page, tmp_path, monkeypatch, quick_compilation):
    if "import torch" in SNIPPETS[page]:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(SNIPPETS[page], page, "exec"), {"__name__": "snippets"})


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"(?ms)^```.*?^```", "", text)
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
