import pytest
from hypothesis import given
from hypothesis import strategies as st

from backfills.errors import PlainError
from backfills.planning import selection
from backfills.planning.selection import Selection, parse_names
from backfills.planning.task_graph import TaskGraph, TaskShape

GRAPH = TaskGraph(
    [
        TaskShape("up", ["extract", "down"], is_setup=True),
        TaskShape("extract", ["eu.clean", "us.clean"]),
        TaskShape("eu.clean", ["load"], groups=["eu"]),
        TaskShape("us.clean", ["load"], groups=["us"]),
        TaskShape("load", ["down", "notify"]),
        TaskShape("down", is_teardown=True),
        TaskShape("notify"),
    ]
)


def running(*arguments, **options):
    return [task_id for task_id, role in Selection(*arguments, **options).roles(GRAPH).items() if role.runs]


def test_a_name_is_a_task_a_group_or_a_glob():
    assert running(["notify"]) == ["notify"]
    assert running(["eu"]) == ["up", "eu.clean", "down"]
    assert running(["*.clean"]) == running(["?u", "us"]) == ["up", "eu.clean", "us.clean", "down"]


def test_each_task_has_its_reason():
    roles = Selection(["eu"], with_downstream=True, exceptions=["notify"]).roles(GRAPH)
    assert {task_id: role.label for task_id, role in roles.items()} == {
        "up": "runs as a setup",
        "extract": "kept as it is",
        "eu.clean": "runs",
        "us.clean": "kept as it is",
        "load": "runs as downstream",
        "down": "runs as downstream",
        "notify": "left out",
    }


def test_an_exception_holds_against_a_setup_and_alone_starts_from_every_task():
    assert running(["load"], exceptions=["up", "down"]) == ["load"]
    assert running(exceptions=["notify", "us"]) == ["up", "extract", "eu.clean", "load", "down"]


def test_a_task_behind_a_kept_one_would_start_too_early_and_so_would_all_after_it():
    assert GRAPH.too_early(["extract", "eu.clean", "load"]) == set()
    assert GRAPH.too_early(["extract", "load", "notify"]) == {"load", "notify"}
    assert GRAPH.too_early(["up", "eu.clean", "down"]) == {"down"}


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6))), st.sets(st.integers(0, 6), min_size=1))
def test_clearing_in_steps_runs_each_task_after_all_that_is_upstream_of_it(edges, numbers):
    graph = TaskGraph(TaskShape(str(n), [str(b) for a, b in edges if a == n < b]) for n in range(7))
    owed, done = set(map(str, numbers)), set()
    while owed:
        step = owed - graph.too_early(owed)
        within = TaskGraph(TaskShape(each, [n for n in graph[each].downstream if n in step]) for each in step)
        assert step
        for task_id in step:
            assert graph.ancestors([task_id]) & (owed | done) <= done | within.ancestors([task_id])
        owed, done = owed - step, done | step


@pytest.mark.parametrize(
    "text", ["load notify", " load,\r\nnotify; load ", "\ufeff“load”,\u00a0'notify'", "`load`\tnotify"]
)
def test_names_as_people_type_them(text):
    assert parse_names(text) == ["load", "notify"]


@pytest.mark.parametrize(
    ("text", "told"), [(" ".join(map(str, range(2001))), "limit is 2,000"), ("x" * 251, "at most 250")], ids="ab"
)
def test_too_much_is_refused(text, told):
    with pytest.raises(PlainError, match=told):
        parse_names(text)


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("Load", "shop has no task or group Load. Did you mean load?"),
        ("clean", "Did you mean eu.clean or us.clean?"),
        ("extarct*", "No task or group of shop matches extarct*. Did you mean extract?"),
        ("zzz", "Its tasks are up, extract, eu.clean"),
    ],
)
def test_an_unknown_name_is_answered_with_near_ones(name, told):
    assert not selection.matching(GRAPH, [name])
    assert told in selection.unknown(GRAPH, "shop", name)
