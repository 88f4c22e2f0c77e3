"""The manual's samples run, its links lead somewhere, and its reference misses nothing."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jax_flash

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(path):
    return str(path.relative_to(ROOT))


def program_of(page):
    """The page's samples as one program, each line keeping its number."""
    text, program = page.read_text(), ""
    for sample in SAMPLE.finditer(text):
        program += "\n" * (text.count("\n", 0, sample.start(1)) - program.count("\n")) + sample[1]
    return program


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=name_of)
def test_samples_run(page):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "8",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    command = [sys.executable, "-W", "error::UserWarning", "-c", program_of(page)]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name_of)
def test_links_lead_somewhere(page):
    prose = SAMPLE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_names_every_call_option_mod_and_setting():
    source = "".join(path.read_text() for path in ROOT.glob("jax_flash/**/*.py"))
    settings = re.findall(r'environ\.get\("(JAX_FLASH_\w+)', source)
    options = inspect.signature(jax_flash.attention).parameters
    mods = re.findall(r"^def ([a-z]\w+)", inspect.getsource(jax_flash.mods), re.MULTILINE)
    for page, names in ("api", [*jax_flash.__all__, *options, *settings]), ("mods", mods):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
