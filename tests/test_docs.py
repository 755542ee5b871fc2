"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$", re.M)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)")
MISSING_EXTRA = re.compile(
    r"minidnn\.errors\.MissingExtraError: .*"
    r"|ModuleNotFoundError: No module named '(torch|onnx|onnxruntime|matplotlib|mpi4py|cupy)'"
)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script_of(page):
    """The page's Python blocks, each line at its own number so that tracebacks point to it."""
    text = page.read_text(encoding="utf-8")
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        if block["language"] in ("python", "py"):
            first = text.count("\n", 0, block.start("code"))
            for number, line in enumerate(block["code"].splitlines(), first):
                lines[number] = line.removeprefix(block["indent"])
    return "\n".join(lines)


def run(page, folder):
    script, empty = folder / f"{page.stem}_page.py", folder / "empty"
    script.write_text(script_of(page), encoding="utf-8")
    empty.mkdir()
    command = [sys.executable, script]
    return subprocess.run(command, cwd=empty, capture_output=True, text=True, errors="replace")


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ +(.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = page.parent / unquote(address.path) if address.path else page
    if target.is_file() and target.suffix == ".md" and address.fragment:
        return unquote(address.fragment) in anchors_of(target)
    return target.exists()


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    return [link for link in LINK.findall(prose) if not leads_somewhere(link, page)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page.name == "README.md" else pytest.mark.ci)
        for page in PAGES
        if script_of(page).strip()
    ],
    ids=name_of,
)
def test_code_runs(page, tmp_path):
    result = run(page, tmp_path)
    last_words = result.stderr.strip().rpartition("\n")[2]
    if result.returncode and MISSING_EXTRA.fullmatch(last_words):
        pytest.skip(last_words)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_faulty_page_is_found_out(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `first` heading\n"
        "[good](#a-first-heading), [good](page.md), [bad](#second), ![bad](missing.png)\n"
        "```python\nzero = 0\n```\n"
        "```sh\nnot [python](nor-a-link)\n```\n"
        "- In a list:\n  ```python\n  1 / zero\n  ```\n"
    )
    assert broken_links(page) == ["#second", "missing.png"]
    complaint = run(page, tmp_path).stderr
    assert "line 11" in complaint and "ZeroDivisionError" in complaint
