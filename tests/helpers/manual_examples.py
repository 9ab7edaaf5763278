"""Finds the manual's examples, and runs a page's as its reader would.

A comment on the line before a block says what else it takes, or what to do with it:

    <!-- needs: torch -->        run by the tests that `RUN_BY` names
    <!-- append to: FILE -->     added to that file, which later blocks use
    <!-- not run: REASON -->
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.helpers.paths import ROOT

PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
RUN_BY = {
    "torch": "tests/learn/baselines/test_manual.py",
    "site": "tests/deploy/test_deploy_page.py",
}
# Commands that are left out of a shell block, by how they begin.
LEFT_OUT = {
    "make ": "a target of the Makefile, which CI or a benchmark runs",
    "git ": "it needs the repository's address, or changes the clone",
    "pip install ": "it changes the environment; tests/release installs the wheel",
    "python3 -m venv ": "it changes the environment; tests/release installs the wheel",
}
REMOTE = re.compile(r"\b[a-z0-9]+://(?!127\.0\.0\.1[:/])\S*")


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str
    notes: dict[str, str]


def blocks(page):
    found, notes = [], {}
    for token in MarkdownIt().parse((ROOT / page).read_text()):
        if token.type == "fence":
            found.append(Block(page, token.map[0] + 1, token.info, token.content, notes))
        comment = token.content if token.type == "html_block" else ""
        notes = dict(re.findall(r"<!-- ([a-z ]+): (.+?) -->", comment))
    return found


def runnable(page, *having):
    """The blocks of a page that can be run by whoever has those things."""
    chosen = []
    for block in blocks(page):
        if block.language == "sh":
            lines = block.code.replace("\\\n", "").splitlines(keepends=True)
            kept = (line for line in lines if not line.startswith(tuple(LEFT_OUT)))
            block = block._replace(code="".join(kept))
        is_example = block.language in ("python", "sh") or "append to" in block.notes
        possible = "not run" not in block.notes and block.notes.get("needs") in (None, *having)
        if is_example and possible and block.code.strip():
            chosen.append(block)
    return chosen


def pages_that_need(thing):
    return [p for p in PAGES if any(block.notes.get("needs") == thing for block in blocks(p))]


def follow(chosen, folder, *, instead=None, environment=None, chatter=None):
    """Run blocks in order in a new process, which must print no warning. Gives what it printed.

    `instead` replaces text, such as a server's address. `chatter` matches the lines of standard
    error that report progress.
    """
    assert chosen
    for old, new in (instead or {}).items():
        chosen = [block._replace(code=block.code.replace(old, new)) for block in chosen]
    assert [url for block in chosen for url in REMOTE.findall(block.code)] == []
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", Path(__file__).with_name("example_runner.py").read_text()],
        input=json.dumps(chosen).encode(),
        capture_output=True,
        cwd=folder,
        env=os.environ | {"PATH": path, "MPLBACKEND": "agg"} | (environment or {}),
    )
    printed, complaints = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == 0, printed + complaints
    unexpected = [ln for ln in complaints.splitlines() if not (chatter and re.match(chatter, ln))]
    assert not unexpected, complaints
    assert "warning" not in printed.lower(), printed
    return printed
