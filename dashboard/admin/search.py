"""Reads what is typed into a list's search box as the names that pages and mail show."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from enum import StrEnum
from typing import Any

from django.contrib import admin, messages
from django.db.models import ForeignObjectRel, Model, Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Backfill, Dag
from backfills.planning.dates import parse_zone
from backfills.storage.bulk import Among
from dashboard.admin import worded_dates
from dashboard.admin.worded_dates import MONTHS, YEAR

MOST_TERMS = 20

_ISO_DATE = rf"{YEAR}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?(?:Z| UTC|[+-]\d\d:\d\d)?)?"
# As the lists themselves write it: "Jan. 2, 2025, 7 p.m.".
_LISTED_DATE = rf"[a-z]+\.? \d\d?, {YEAR}(?:, (?:midnight|noon|[\d:]+ [ap]\.m\.))?"
_BACKFILL = r"(?:(?P<dag>[\w.-]+) )?(?:#(?P<id>[0-9]{1,18})|ordered (?P<ordered>[0-9]{1,18}))"
_NUMBER = r"[0-9]{1,9}"
_NOTHING = Q(pk__in=[])


class SearchAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """A list that is searched by the names that pages show.

    A row is found if each term matches one of its fields. Related tables are asked once, not for each row.
    """

    run_fields: Sequence[str] = ()
    """Text in the large tables. It is not read for a term that is a DAG's name, which an index answers."""
    date_fields: Sequence[str] = ()
    label_fields: Mapping[str, type[StrEnum]] = {}
    """Each is found by its stored value and by its label."""
    numbered: tuple[str, str] | None = None
    """A noun and a field, for names such as "ordinal 4"."""
    backfill_path: str | None = None
    dag_path: str | None = None
    """For a list with logical dates, which sentences name in the DAG's zone."""

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        terms = list(self._terms(search_term))
        if len(terms) > MOST_TERMS:
            messages.error(request, f"Search for at most {MOST_TERMS} words.")
            return queryset.none(), False
        try:
            return queryset.filter(*map(self._matching, terms)), False
        except PlainError as error:
            messages.error(request, str(error))
            return queryset.none(), False

    def of_backfills(self, backfills: QuerySet[Backfill]) -> Q:
        path = f"{self.backfill_path}__pk" if self.backfill_path else "pk"
        return _where(self.model, path, "in", backfills)

    def of_removed_backfills(self, number: str, dag: str | None) -> Q:
        """Matches rows by a backfill's former name. For rows that outlive their deployment."""
        return _NOTHING

    def is_a_dag(self, name: str) -> bool:
        return Dag.objects.filter(name__iexact=name).exists()

    def between(self, start: datetime, end: datetime) -> Q:
        span = (start, end - timedelta.resolution)
        return Q(_NOTHING, *(_where(self.model, path, "range", span) for path in self.date_fields), _connector=Q.OR)

    def _terms(self, text: str) -> Iterator[re.Match[str]]:
        """Words, but a name of several words stays whole."""
        labels = (label for choices in self.label_fields.values() for label in map(_label, choices) if " " in label)
        shapes = [
            rf"(?P<date>{_ISO_DATE}|{_LISTED_DATE})",
            worded_dates.PATTERN,
            *([_BACKFILL] if self.backfill_path is not None else []),
            *([rf"{self.numbered[0]} (?P<number>{_NUMBER})(?: for)?"] if self.numbered else []),
            r"""(?P<quote>["'])(?P<quoted>.+?)(?P=quote)""",
            *map(re.escape, sorted(labels, key=len, reverse=True)),
            r"\S+?",
        ]
        # Brackets and stops come along when a name is copied from a sentence.
        term = rf"[(\[]?(?P<text>{'|'.join(shapes)})[)\]:,.]?(?= |$)"
        return re.finditer(term, " ".join(text.split()), re.IGNORECASE)

    def _matching(self, term: re.Match[str]) -> Q:
        parts = term.groupdict()
        if self.numbered and parts["number"]:
            return Q((self.numbered[1], int(parts["number"])))
        if parts.get("id") or parts.get("ordered"):
            # Older mail and audit entries name an ordered backfill in the second way.
            number = Q(pk=parts["id"]) if parts["id"] else Q(is_ordered=True, pk=parts["ordered"])
            backfills, before = Backfill.objects.filter(number), parts["dag"]
            shown = f"#{parts['id']}" if parts["id"] else f"ordered {parts['ordered']}"
            if before and self.is_a_dag(before):
                named = backfills.filter(dag__name__iexact=before)
                return self.of_backfills(named) | self.of_removed_backfills(shown, before)
            numbered = self.of_backfills(backfills) | self.of_removed_backfills(shown, None)
            return numbered & (self._containing(before) if before else Q())
        found = self._containing(parts["quoted"] or parts["text"])
        if parts["stretches"]:
            return found | self._dated(parts["stretches"], parts["zone"])
        return found | self.between(*span) if parts["date"] and (span := _span(parts["date"])) else found

    def _dated(self, stretches: str, zone_name: str | None) -> Q:
        def within(zone: tzinfo) -> Q:
            return Q(_NOTHING, *(self.between(*span) for span in worded_dates.spans(stretches, zone)), _connector=Q.OR)

        if zone_name or not self.dag_path:
            return within(parse_zone(zone_name) if zone_name else timezone.get_current_timezone())
        found = _NOTHING
        for zone, ids in worded_dates.dags_by_zone().items():
            found |= _where(self.model, self.dag_path, "in", Dag.objects.filter(Among("pk", ids))) & within(zone)
        return found

    def _containing(self, text: str) -> Q:
        paths = [*self.search_fields, *(self.run_fields if self.run_fields and not self.is_a_dag(text) else ())]
        ways = [_where(self.model, path, "icontains", text) for path in paths]
        for field, choices in self.label_fields.items():
            named = [each.value for each in choices if f" {text.lower()} " in f" {each.value} {_label(each)} "]
            ways.append(Q((f"{field}__in", named)))
        if self.numbered and re.fullmatch(_NUMBER, text):
            ways.append(Q((self.numbered[1], int(text))))
        return Q(*ways, _connector=Q.OR)


def _label(choice: StrEnum) -> str:
    return str(getattr(choice, "label", choice.replace("_", " "))).lower()


def _where(model: type[Model], path: str, lookup: str, value: object) -> Q:
    """Follows relations by subqueries. A join would be made for each row, and could list a row twice."""
    name, _, rest = path.partition("__")
    field = model._meta.get_field(name) if rest else None
    if field is None or not isinstance(field.related_model, type):
        return Q((f"{path}__{lookup}", value))
    related = field.related_model._base_manager.filter(_where(field.related_model, rest, lookup, value))
    if isinstance(field, ForeignObjectRel):
        return Q(pk__in=related.values(field.field.name))
    return Q((f"{name}__in", related))


def _span(text: str) -> tuple[datetime, datetime] | None:
    """The day, or the minute or second that an ISO time names, in the reader's zone unless it has its own."""
    try:
        if re.fullmatch(_ISO_DATE, text, re.IGNORECASE):
            start = datetime.fromisoformat(text.upper().replace(" UTC", "Z"))
            unit = "seconds" if text[16:17] == ":" else "minutes" if text[10:] else "days"
        else:
            day, year = map(int, re.findall(r"\d+", text)[:2])
            month = MONTHS.index(re.findall("[a-z]+", text.lower())[0][:3])
            start, unit = datetime(year, month, day, tzinfo=timezone.get_current_timezone()), "days"
    except ValueError:
        return None
    start = start if start.tzinfo else timezone.make_aware(start)
    return start.astimezone(UTC), (start + timedelta(**{unit: 1})).astimezone(UTC)
