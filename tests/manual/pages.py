"""Reads the manual's fenced blocks."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.S | re.M)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """A block that opens with `# file: name` is for the reader to save."""
        return (named := re.match(r"# file: (\S+)", self.text)) and named[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("sh", "bash") else []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    return [Block(*found) for found in FENCE.findall(PAGES[page].read_text())]
