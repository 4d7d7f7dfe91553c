"""The New backfill form. It only draws fields: `parse_request` reads them, for the command line too."""

import json
from collections.abc import Iterable, Mapping

from django import forms

from backfills.models import Dag, Deployment
from backfills.planning import params
from backfills.planning.facts import Param, PlanIssue
from backfills.planning.request import AUTOMATIC, DEFAULT_CAP


def _text(label: str, help_text: str = "", **attrs: str) -> forms.CharField:
    widget = forms.Textarea(attrs) if "rows" in attrs else forms.TextInput({"autocomplete": "off", **attrs})
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


def _choice(label: str, choices: Mapping[str, str], help_text: str = "") -> forms.ChoiceField:
    return forms.ChoiceField(label=label, choices=list(choices.items()), required=False, help_text=help_text)


class PaceForm(forms.Form):
    start_at = _text("Start at", placeholder="20:00, or 2026-05-13 20:00")
    window = _text("Only in this window", "A zone may follow it.", placeholder="Mon-Fri 20:00-06:00, Sat-Sun")
    finish_in_window = forms.BooleanField(label="Release nothing that would likely run past its end", required=False)
    try_first = _text("Try first", "So many dates run, and then it asks.", inputmode="numeric")
    yield_to_schedule = forms.BooleanField(label="Yield to the DAG's schedule and to ordinary tasks", required=False)
    stop_rate = _text("Stop at a failure rate over", placeholder="20% of the last 20")

    def __init__(self, typed: Mapping[str, str], blockers: Iterable[PlanIssue] = ()) -> None:
        super().__init__(initial=dict(typed))
        self.blockers: dict[str, list[PlanIssue]] = {}
        for blocker in blockers:
            self.blockers.setdefault(blocker.field, []).append(blocker)
        self._mark_invalid()

    def _mark_invalid(self) -> None:
        for name in self.blockers.keys() & self.fields.keys():
            self.fields[name].widget.attrs |= {"aria-invalid": "true", "aria-describedby": f"id_{name}_error"}

    @property
    def is_paced(self) -> bool:
        """Whether any of these options has a value or a fault to show."""
        return any(self.initial.get(name) or name in self.blockers for name in (*PaceForm.base_fields, "queue"))


class BackfillForm(PaceForm):
    queue = forms.BooleanField(label="If the DAG is busy, queue until it is free", required=False)
    deployment = _choice("Deployment", {})
    dag = _text("DAG", list="dag-names", placeholder="Type to search")
    from_date = _text("From", placeholder="2026-05-13")
    to_date = _text("To", "A date alone includes that whole day.", placeholder="13 May 2026 18:00")
    zone = _text("Time zone", list="zone-names")
    # Set by the page once the user has typed a zone, which a change of DAG then leaves alone.
    is_zone_typed = forms.CharField(required=False, widget=forms.HiddenInput)
    dates = _text("List of dates", "One per line, or separated by commas or semicolons.", rows="2")
    direction = _choice("Direction", {"forward": "Oldest first", "reverse": "Newest first"})
    max_active_runs = _text("Max active runs", inputmode="numeric")
    reprocess = _choice(
        "Reprocess",
        {
            "": "Missing dates (all, for chosen tasks)",
            "none": "None: only missing dates",
            "failed": "Failed: failed dates too",
            "completed": "Completed: every date",
        },
    )
    # The names that no box of the picker stands for.
    tasks = _text("Run by pattern", placeholder="load_*", spellcheck="false")
    except_tasks = _text("Leave out by pattern", placeholder="*.notify", spellcheck="false")
    downstream_tasks = forms.BooleanField(label="With all that is downstream of them", required=False)
    with_downstream = forms.BooleanField(label="With every DAG that is built from these dates", required=False)
    with_dags = _text("Or only with these DAGs", "The DAGs in between come along.", spellcheck="false")
    with_missing_upstream = forms.BooleanField(label="With inputs that are missing, failed or stale", required=False)
    stop_after_failures = _text(
        "Stop after failures",
        "Blank: 1 at a cap of one, but not in a chain; otherwise never. 0: never.",
        inputmode="numeric",
    )
    use_all_slots = forms.BooleanField(label="Leave no run free for the DAG's schedule", required=False)
    conf = _text("Conf", "A JSON object, for keys that have no field.", rows="3", spellcheck="false")
    run_on_latest = _choice(
        "Re-runs use", {"yes": "The latest DAG version", "no": "Their own DAG version", "": "Airflow's default version"}
    )
    note = _text("Note", placeholder="Why this backfill is needed")

    def __init__(
        self,
        typed: Mapping[str, str],
        deployments: Iterable[Deployment],
        blockers: Iterable[PlanIssue],
        warnings: Iterable[PlanIssue] = (),
        dag: Dag | None = None,
    ) -> None:
        super().__init__(typed, blockers)
        self.fields["max_active_runs"].widget.attrs["placeholder"] = str(default_cap(dag))
        self.mode = typed.get("mode") or AUTOMATIC
        field = self.fields["deployment"]
        assert isinstance(field, forms.ChoiceField)
        field.choices = [(each.name, each.name) for each in deployments]
        of_params = params.with_fields(dag.definition.described_params if dag else {})
        for name, param in of_params.items():
            self.fields[name] = _param_field(name.removeprefix(params.PREFIX), param)
            self.initial.setdefault(name, params.text_of(param, param.default))
        self._param_names = list(of_params)
        self._mark_invalid()
        # These say how the dates were read, which may be what the blocker comes from.
        self.warnings = [each for each in warnings if each.field == "zone" or each.code == "left_out"]

    @property
    def param_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self._param_names]


def _param_field(name: str, param: Param) -> forms.Field:
    kind, default = params.kind_of(param), params.text_of(param, param.default)
    label = str(param.schema.get("title") or name)
    types = " or ".join(each for each in params.types_of(param) if each != "null").capitalize()
    shown = json.dumps(param.default, ensure_ascii=False)[:60] if default else "none"
    help_text = f"{param.description} {f'{types}; default' if kind != params.Kind.CHOICE else 'Default'}: {shown}."
    if kind == params.Kind.CHOICE:
        values = params.choices_of(param)
        choices = {params.text_of(param, each): each if isinstance(each, str) else json.dumps(each) for each in values}
        return _choice(label, choices, help_text.strip())
    return _text(label, help_text.strip(), **{"rows": "2"} if kind == params.Kind.JSON or "\n" in default else {})


def default_cap(dag: Dag | None) -> int:
    """Within the DAG's own max_active_runs, which a native backfill would ignore."""
    return min(DEFAULT_CAP, max((dag and dag.max_active_runs) or DEFAULT_CAP, 1))


def default_zone(dag: Dag | None) -> str:
    return str((dag and dag.definition.zone) or "UTC")


def default_conf(dag: Dag | None) -> str:
    """The defaults of a DAG's params, as JSON."""
    defaults = dag.definition.param_defaults if dag else {}
    return json.dumps(defaults, indent=2, ensure_ascii=False) if defaults else ""
