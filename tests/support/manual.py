"""Reads the manual's Markdown: its links, its headings and its code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", text))


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def shell_blocks(text):
    return [code for language, code in FENCE.findall(text) if language == "sh"]


def code_blocks(text):
    return [code for _, code in FENCE.findall(text)] + INDENTED.findall(FENCE.sub("", text))


def section(text, heading):
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
