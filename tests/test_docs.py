"""The manual's Python and tutorial run, its commands are valid, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from jaxtrain.cli.parser import parse
from jaxtrain.config.sources import read_settings, resolve

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def blocks(text, language):
    return "\n".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", text))


def prose(text):
    return re.sub(r"(?ms)^```.*?^```", "", text)


def commands(text):
    """The arguments of each `jaxtrain` command. One with [optional] parts is not to be typed."""
    lines = blocks(text, "sh").replace("\\\n", " ").splitlines()
    typed = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jaxtrain ")]
    return [words for words in typed if not any(word.startswith("[") for word in words)]


def links(page):
    """Each link within the repository, as its file and its anchor."""
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(PAGES[page])):
        name, _, anchor = link.partition("#")
        yield (((ROOT / page).parent / name if name else ROOT / page).resolve(), anchor)


def anchors(file):
    headings = re.findall(r"(?m)^#+ (.*)", prose(file.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(PAGES[page], "python")])
def test_a_pages_snippets_run_as_one_program(page, tmp_path, monkeypatch):
    program = blocks(PAGES[page], "python")
    if "import torch" in program:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(program, page, "exec"), {"__name__": "snippets"})


@pytest.mark.parametrize("page", [page for page in PAGES if commands(PAGES[page])])
def test_a_pages_commands_have_options_and_keys_that_exist(page):
    for words in commands(PAGES[page]):
        if words == ["--version"]:
            continue
        parsed = parse(words)
        overrides = [word for word in getattr(parsed, "overrides", []) if "=" in word]
        resolve(read_settings(None, getattr(parsed, "data", None), overrides))


def test_the_tutorial_runs_to_its_export(command, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    tutorial = PAGES["docs/tutorial.md"]
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(PAGES["docs/reference/api.md"], "utf-8")
    for name, text in re.findall(r"(?ms)^cat > (\S+) <<'END'\n(.*?)^END", tutorial):
        Path(name).write_text(text, "utf-8")
    briefly = ["train.steps=2", "model.d_model=16", "model.num_layers=1", "samples.every=0"]
    for words in commands(tutorial):
        command(*words, *(briefly if parse(words).command == "train" else []))
    assert Path("curves.png").exists() and Path("my-model/model.safetensors").exists()


def test_links_lead_to_files_and_headings_that_exist():
    broken = [
        f"{page}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in links("README.md")}
    unlinked = [page for page in PAGES if (ROOT / page).resolve() not in linked]
    assert unlinked == ["README.md"]
