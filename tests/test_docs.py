"""The manual's code samples run, and its links lead somewhere."""

import os
import re
import string
import subprocess
import sys
from pathlib import Path

import hf_support
import pytest
import transformers
from memory_support import on_linux

HOME = Path(__file__).parent.parent
README, MANUAL = HOME / "README.md", sorted((HOME / "docs").glob("*.md"))
PAGES = [README, HOME / "CHANGELOG.md", *MANUAL]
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


@on_linux
def test_every_sample_of_the_readme_runs(tmp_path):
    """A folder with the name of the hub's model stands in for it."""
    letters = {letter: at for at, letter in enumerate(string.ascii_letters + "Ġ")}  # the last is a space
    tokenizer = transformers.GPT2Tokenizer(letters, [])
    model = hf_support.llama(vocab_size=len(tokenizer))
    for each in (tokenizer, model):
        each.save_pretrained(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])
    assert run_samples(README, tmp_path).splitlines()[0] == expected
    assert "<!-- not run -->" not in README.read_text()


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
