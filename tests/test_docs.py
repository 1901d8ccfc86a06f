"""The manual's code samples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import hf_support
import pytest
from memory_support import on_linux

HOME = Path(__file__).parent.parent
README, MANUAL = HOME / "README.md", sorted((HOME / "docs").glob("*.md"))
TUTORIALS = sorted((HOME / "docs" / "tutorials").glob("*.md"))
PAGES = [README, HOME / "CHANGELOG.md", *MANUAL, *TUTORIALS]
SAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHOWS_A_FALLBACK = "eager_parts"  # a sample that reads this is about code that runs as Python


def run_samples(page, folder):
    """What they print. They run as they are written, without the hub, and must not fall back to Python."""
    script = ["import fallbacks; fallbacks.forbid()"]
    for sample in SAMPLE.findall(page.read_text()):
        if SHOWS_A_FALLBACK in sample:
            script += ["assert not fallbacks.take()", sample, "assert fallbacks.take()"]
        else:
            script.append(sample)
    (folder / "samples.py").write_text("\n".join(script))
    paths = [str(HOME / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONWARNINGS": "", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "samples.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if SAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_samples_of_a_page_run_in_order(page, tmp_path):
    run_samples(page, tmp_path)


def stand_in_for_the_hub(page, folder):
    """A small model in a folder with the name of each that the page takes from the hub."""
    for name in set(re.findall(r"HuggingFaceTB/[\w.-]+", page.read_text())):
        hf_support.save_chat_model(folder / name)


def run_command(page, start, folder, text=""):
    """Run the page's one command that starts so."""
    (line,) = re.findall(rf"^(?:\$ )?({start} .*)", page.read_text(), re.MULTILINE)
    command, variables = [sys.executable, "-m", *line.split()], os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=variables, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@on_linux
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_runs_and_prints_what_it_shows(page, tmp_path):
    """Apart from the figures, and from what a model says."""
    stand_in_for_the_hub(page, tmp_path)
    printed = run_samples(page, tmp_path)
    labels = re.findall(r"^```text\n((?:lastuse )?[A-Za-z]+(?::|  ))", page.read_text(), re.MULTILINE)
    assert printed and [label for label in labels if label not in printed] == []
    assert "<!-- not run -->" not in page.read_text()


@on_linux
def test_the_readme_chats(tmp_path):
    stand_in_for_the_hub(README, tmp_path)
    done = run_command(README, "lastuse chat", tmp_path, "Hello\n\nAgain\n")
    assert [len(reply) for reply in done.stdout.splitlines()] == [6, 6]
    assert len(re.findall(r"lastuse: 6 tokens at [\d.]+ tokens/s, peak ", done.stderr)) == 2


@on_linux
def test_the_readme_trains_with_one_line_and_with_none(tmp_path):
    (sample,) = SAMPLE.findall(README.read_text())
    (tmp_path / "train.py").write_text(re.sub(r".*lastuse.*\n", "", sample))
    done = run_command(README, "lastuse exec", tmp_path)
    assert done.stdout == run_samples(README, tmp_path) == "loss 2.3\n"
    assert "lastuse: peak" in done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_their_headings():
    pattern = re.compile(r"\]\(([^)#:]*)(?:#([^)]+))?\)")
    links = [(page, *link) for page in PAGES for link in pattern.findall(page.read_text())]
    assert links
    assert [(page.name, file) for page, file, _ in links if not (page.parent / file).exists()] == []
    assert [
        (page.name, file, anchor)
        for page, file, anchor in links
        if anchor and anchor not in anchors(page.parent / file if file else page)
    ] == []


def test_the_source_names_only_pages_that_exist():
    named = {
        name
        for path in (HOME / "src").rglob("*.py")
        for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())
    }
    assert named and [name for name in named if not (HOME / name).exists()] == []
