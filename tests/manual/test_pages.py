"""What can be checked of the manual without a server: its links, its pictures, and that its commands parse."""

import re
import shlex

import pytest
from django.core.management import get_commands, load_command_class

from backfills.errors import PlainError
from dashboard.cli.entry import _parser
from tests.support.manual import PAGES, ROOT, anchors, code_blocks, links

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
# Where a command can start: on a line, in $(...), after && or |, after variables, or in a Compose service.
COMMAND = re.compile(
    r"(?:^|\$\(|&&|\||docker compose .* (?:web|migrate) ) *(?:\w+=(?:\$\(.*?\)|\S*) +)*backfillwatch(?= )", re.MULTILINE
)


def targets(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in links(page.read_text()):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def commands(block):
    """The words after `backfillwatch` in each command of a block, with a number for each placeholder of one."""
    block = block.replace("\\\n", " ")
    starts = {found.end() for at in range(len(block)) if (found := COMMAND.match(block, at))}
    for start in sorted(starts):
        reader = shlex.shlex(block[start:].partition("\n")[0], posix=True, punctuation_chars=True)
        reader.whitespace_split = True
        words = []
        for word in reader:
            if word in (")", "&&", "|", ">", ";"):
                break
            words.append("1" if word in ("ID", "FINDING_ID") else word)
        yield words


def parse(words):
    if words[0] == "manage":
        command = load_command_class(get_commands()[words[1]], words[1])
        return command.create_parser("backfillwatch manage", words[1]).parse_args(words[2:])
    return _parser().parse_args(words)


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in targets(page)
        if not path.exists() or (anchor and anchor not in anchors(path.read_text()))
    ]
    assert broken == []


def test_every_picture_is_shown_and_every_page_is_in_an_index():
    pictures = {path for path in (ROOT / "docs").rglob("*") if path.is_file() and path.suffix != ".md"}
    assert pictures == {path for page in PAGES for path, _ in targets(page) if path.suffix == ".png"}
    listed = {path for index in ("README.md", "docs/README.md") for path, _ in targets(ROOT / index)}
    assert set(PAGES) - listed == set()


@each_page
def test_every_command_parses(page):
    refused = []
    for block in code_blocks(page.read_text()):
        for words in commands(block):
            try:
                parse(words)
            except PlainError as error:
                refused.append(f"{shlex.join(words)}: {error}")
    assert refused == []


def test_commands_are_found_wherever_they_stand():
    block = """
TOKEN=$(backfillwatch manage create_token admin --name 'a b') \\
    backfillwatch list   # a remark
cd ~/backfillwatch && backfillwatch status ID > status.txt
docker compose exec web backfillwatch check production
docker compose exec postgres pg_dump -U backfillwatch --format=custom
"""
    assert list(commands(block)) == [
        ["manage", "create_token", "admin", "--name", "a b"],
        ["list"],
        ["status", "1"],
        ["check", "production"],
    ]
    with pytest.raises(PlainError, match="unknown option --tusk"):
        parse(["create", "demo", "orders", "--tusk", "load"])
