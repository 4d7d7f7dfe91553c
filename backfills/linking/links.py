"""Keeps a deployment's links: those that its DAGs' ends make, and what people say of them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from difflib import get_close_matches

from django.db import transaction
from django.utils import timezone

from backfills import wording
from backfills.errors import NotAllowed, PlainError
from backfills.hiding import screen
from backfills.linking import date_rules
from backfills.linking.date_rules import Offset
from backfills.linking.ends import End, EndKind
from backfills.linking.strands import Strand, StrandKind
from backfills.linking.study import Study
from backfills.models import Dag, Deployment, Link, LinkEnd, LinkWatch
from backfills.models.action import ActionKind, ActionState
from backfills.planning import selection
from backfills.planning.definition import Definition
from backfills.rights import Role, rights_of
from backfills.storage.bulk import Among

BY_API_ALONE = (
    "By the API alone, links may be missing: a sensor or a trigger shows only once it has run, a marker or a subclass "
    "with another name never does, and DAGs are read one at a time."
)


def store_ends(deployment: Deployment, definitions: Mapping[int, Definition]) -> None:
    """Brings the stored ends of these DAGs, given by id, in line with their definitions."""
    stored = {(each.dag_id, each.as_end()): each.pk for each in LinkEnd.objects.filter(Among("dag", definitions))}
    defined = {
        (pk, End(kind, task_id, target, tuple(tasks), *rest))
        for pk, definition in definitions.items()
        for kind, task_id, target, tasks, *rest in definition.link_ends
    }
    if defined != stored.keys():
        LinkEnd.objects.filter(Among("id", [pk for key, pk in stored.items() if key not in defined])).delete()
        LinkEnd.objects.bulk_create(LinkEnd(dag_id=pk, **end._asdict()) for pk, end in sorted(defined - stored.keys()))
        ask_to_relink(deployment)


def ask_to_relink(deployment: Deployment) -> None:
    LinkWatch.objects.update_or_create(deployment=deployment, defaults={"relink_due": True, "due_at": timezone.now()})


def relink(deployment: Deployment) -> None:
    """Makes the links from the stored ends. The caller holds the deployment's lock."""
    found = _strands_by_pair(deployment)
    for link in deployment.links.all():
        strands = [each.to_stored() for each in found.pop((link.upstream_id, link.downstream_id), ())]
        if strands != link.found:
            # A rule that has held for one more date changes no verdict.
            link.review_due |= _essence(strands) != _essence(link.found)
            link.found = strands
            link.save(update_fields=["found", "review_due"])
    Link.objects.bulk_create(
        Link(deployment=deployment, upstream_id=up, downstream_id=down, found=[each.to_stored() for each in strands])
        for (up, down), strands in found.items()
    )
    deployment.links.filter(found=[], declared__isnull=True, is_off=False).delete()
    deployment.mark_changed()


def _essence(strands: Sequence[Mapping[str, object]]) -> str:
    return json.dumps([{**each, "how": ""} for each in strands], sort_keys=True)


def _strands_by_pair(deployment: Deployment) -> dict[tuple[int, int], list[Strand]]:
    rows = LinkEnd.objects.filter(dag__deployment=deployment).order_by("task_id", "pk")
    ends = [(end, Study.from_stored(end.stored_study)) for end in rows]
    named = deployment.dags.filter(Among("name", {end.target or study.target for end, study in ends}))
    dags = {dag.pk: dag for dag in named | deployment.dags.filter(Among("id", {end.dag_id for end, _ in ends}))}
    found = defaultdict(list)
    for upstream, downstream, strand in _strands(ends, dags):
        if upstream != downstream:
            found[upstream.pk, downstream.pk].append(strand)
    for strands in found.values():
        # A marker names the sensor that it is there to clear, whose own rule is the better known.
        sensors = {task for each in strands if each.kind == StrandKind.SENSOR for task in each.downstream_tasks}
        strands[:] = [
            each for each in strands if each.kind != StrandKind.MARKER or sensors.isdisjoint(each.downstream_tasks)
        ]
    return found


def _strands(ends: Sequence[tuple[LinkEnd, Study]], dags: Mapping[int, Dag]) -> Iterator[tuple[Dag, Dag, Strand]]:
    by_name, scheduled_on = {dag.name: dag for dag in dags.values()}, defaultdict(list)
    for end in (end for end, _ in ends if end.kind == EndKind.INLET):
        scheduled_on[end.target].append(dags[end.dag_id])
    for end, study in ends:
        dag, other = dags[end.dag_id], by_name.get(end.target or study.target)
        ours, theirs = [end.task_id], end.target_tasks or study.target_tasks
        if end.kind == EndKind.OUTLET:
            how = f"It is scheduled on asset {end.target}."
            strand = Strand(kind=StrandKind.ASSET, upstream_tasks=ours, asset=end.target, how=how)
            yield from ((dag, each, strand) for each in scheduled_on[end.target])
        elif other and end.kind == EndKind.TRIGGER:
            yield dag, other, Strand(kind=StrandKind.TRIGGER, upstream_tasks=ours, how="A task triggers it.")
        elif other and end.kind == EndKind.SENSOR:
            rule, how = study.rule(dag.zone, other.zone)
            yield (
                other,
                dag,
                Strand(kind=StrandKind.SENSOR, upstream_tasks=theirs, downstream_tasks=ours, rule=rule, how=how),
            )
        elif other and end.kind == EndKind.MARKER:
            rule = date_rules.declared([Offset(0, 0)], UTC) if end.is_same_date else None
            how = "Its marker names the same date." if rule else "Its marker's date is a template."
            yield (
                dag,
                other,
                Strand(kind=StrandKind.MARKER, upstream_tasks=ours, downstream_tasks=theirs, rule=rule, how=how),
            )


def loose_ends(dag: Dag) -> list[str]:
    """A sentence for each task of a DAG that is known to link it with some DAG, but not with which."""
    found = []
    for end in dag.link_ends.exclude(kind__in=[EndKind.OUTLET, EndKind.INLET]).order_by("task_id"):
        target = end.target or Study.from_stored(end.stored_study).target
        if not target:
            found.append(f"Task {end.task_id} is a {end.kind}, but no run has shown yet which DAG it names.")
        elif not dag.deployment.dags.filter(name=target).exists():
            found.append(f"Task {end.task_id} names DAG {target}, which this Airflow does not have.")
    return found


@transaction.atomic
def declare(
    deployment: Deployment,
    upstream: str,
    downstream: str,
    offsets: str,
    *,
    user: str,
    upstream_tasks: str = "",
    downstream_tasks: str = "",
) -> Link:
    """Declares a link, or corrects one that was found. Each argument is as it was typed."""
    writer, reader = _pair(deployment, upstream, downstream)
    strand = Strand(
        rule=date_rules.declared(date_rules.parse_offsets(offsets), reader.zone),
        upstream_tasks=_tasks(writer, upstream_tasks),
        downstream_tasks=_tasks(reader, downstream_tasks),
        how=f"Declared by {user}.",
    )
    deployment.lock()
    given = {"declared": strand.to_stored(), "is_off": False, "review_due": True}
    link, _ = deployment.links.update_or_create(upstream=writer, downstream=reader, defaults=given)
    _note(link, f"{reader.name} reads {writer.name}: {strand.rule}.", user)
    return link


@transaction.atomic
def switch_off(deployment: Deployment, upstream: str, downstream: str, *, user: str) -> Link:
    """Has plans and findings ignore a link."""
    link = _existing(deployment, upstream, downstream)
    link.is_off = link.review_due = True
    link.save()
    _note(link, f"Link {link} is switched off.", user)
    return link


@transaction.atomic
def reset(deployment: Deployment, upstream: str, downstream: str, *, user: str) -> Link:
    """Forgets what people have said of a link. One that was not found in Airflow then goes."""
    link = _existing(deployment, upstream, downstream)
    link.declared, link.is_off, link.review_due = None, False, True
    link.save()
    _note(link, f"Link {link} is {'as it was found in Airflow' if link.found else 'removed'}.", user)
    if not link.found:
        link.delete()
    return link


def require_rights(user: object, deployment: Deployment, upstream: str, downstream: str) -> None:
    """To change a link, one must see its upstream DAG and operate its downstream one."""
    if not rights_of(user).holds(Role.OPERATOR, _pair(deployment, upstream, downstream)[1].pk):
        raise NotAllowed("A link is changed by those who may operate its downstream DAG.")


def _existing(deployment: Deployment, upstream: str, downstream: str) -> Link:
    writer, reader = _pair(deployment, upstream, downstream)
    deployment.lock()
    if link := deployment.links.filter(upstream=writer, downstream=reader).first():
        return link
    is_swapped = deployment.links.filter(upstream=reader, downstream=writer).exists()
    hint = " There is one the other way round: name the upstream DAG first." * is_swapped
    raise PlainError(f"There is no link from {writer.name} to {reader.name}.{hint}")


def _pair(deployment: Deployment, upstream: str, downstream: str) -> tuple[Dag, Dag]:
    writer, reader = dag_named(deployment, upstream), dag_named(deployment, downstream)
    if writer == reader:
        raise PlainError("A link joins two DAGs. For a DAG that reads its own past, use depends_on_past.")
    return writer, reader


def dag_named(deployment: Deployment, typed: str) -> Dag:
    name = typed.strip().replace("\0", "")[:250]
    if (dag := deployment.dags.filter(name=name).first()) and not screen().hides(dag.pk):
        return dag
    if not name:
        raise PlainError("Name both DAGs.")
    if screen():
        raise PlainError(f"{deployment.name} has no DAG of that name that you may see.")
    close = get_close_matches(name, list(deployment.dags.values_list("name", flat=True)), n=1)
    raise PlainError(f"{deployment.name} has no DAG {name}.{f' Did you mean {close[0]}?' if close else ''}")


def _tasks(dag: Dag, typed: str) -> list[str]:
    names, graph = selection.parse_names(typed), dag.definition.graph
    if names and not graph.shapes:
        raise PlainError(f"The tasks of {dag.name} are not known here yet, so {wording.names(names)} cannot be named.")
    if unknown := next((name for name in names if not selection.matching(graph, [name])), None):
        raise PlainError(selection.unknown(graph, dag.name, unknown))
    return names


def _note(link: Link, message: str, user: str) -> None:
    """Puts a change into the audit log, and has the link's dates judged again."""
    done = {"state": ActionState.DONE.value, "finished_at": timezone.now(), "due_at": None}
    link.deployment.actions.create(
        dag=link.downstream, kind=ActionKind.LINK.value, created_by=user, message=message, **done
    )
    ask_to_relink(link.deployment)
    link.deployment.mark_changed()
