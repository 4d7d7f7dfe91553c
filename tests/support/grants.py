"""The grants that the manual gives, so that the tests run those and no others."""

from pathlib import Path
from types import SimpleNamespace

from tests.support.airflow_database import captured_at, expected_findings
from tests.support.answers import OPTIONAL_ANSWERS, every_answer
from tests.support.mirroring import Watched, comparable

MANUAL = Path(__file__).parents[2] / "docs/connecting.md"
SNAPSHOT = "af332_2_open"


def documented_grants(heading, user, *, optional, release=(3, 3)):
    block = MANUAL.read_text().split(f"### {heading}\n")[1].split("```sql\n")[1].split("```")[0]
    required, extra = block.split("-- Optional")
    lines = required.splitlines() + (extra.splitlines()[1:] if optional else [])
    for_others = "Up to Airflow 3.3" if release >= (3, 4) else "From Airflow 3.4"
    lines = [line.partition(" --")[0] for line in lines if for_others not in line]
    return [line.replace("reader", user).replace("'secret'", "'hunter2'") for line in lines]


def check_that_they_suffice(airflow, url, *, optional):
    """`url` has only those grants on `airflow`, which holds SNAPSHOT."""
    now = captured_at(SNAPSHOT) + airflow.shift
    all_powerful, granted = every_answer(airflow.url, now), every_answer(url, now)
    lacking = {name for name in granted if granted[name] != all_powerful[name]}
    assert lacking == set() if optional else {"definition", "health"} <= lacking <= OPTIONAL_ANSWERS

    watched = Watched(SimpleNamespace(url=url))
    watched.sync(full=True)
    assert comparable(watched.findings()) == comparable(expected_findings(SNAPSHOT))


def documented_permissions(release):
    """The FAB permissions in the manual's table, for one release."""
    table = MANUAL.read_text().split("### The API account's rights\n")[1].split("\n#")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if line.startswith("| `")]
    applies = {"All": True, "3.0": release == (3, 0), "From 3.4": release >= (3, 4)}
    return {name for row in rows if applies[row[1]] for name in row[0].split("`")[1::2]}
