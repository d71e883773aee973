"""Pages marked `<!-- runs as a test -->` are run: their Python, and their `compare` commands."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from terminal import run

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "<!-- runs as a test -->" in page.read_text(encoding="utf-8")
]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CRACKWORLD_CACHE", str(tmp_path / "cache"))
    text, names = page.read_text(encoding="utf-8"), {"__name__": "page"}
    blocks = list(BLOCK.finditer(text))
    assert blocks
    for block in blocks:
        language, title, code = block.groups()
        if title:
            Path(title).write_text(code, encoding="utf-8")
        elif language == "python":
            if "sb3_contrib" in code:
                pytest.importorskip("sb3_contrib")
            padding = "\n" * text.count("\n", 0, block.start(3))  # for tracebacks' line numbers
            exec(compile(padding + code, page, "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("compare "):
                    status, _, errors = run(*shlex.split(line, comments=True)[1:])
                    assert status == 0, f"{line}\n{errors}"
