"""The New backfill form. It only draws fields: `parse_request` reads them, for the command line too."""

import json
from collections.abc import Iterable, Mapping

from django import forms

from backfills.models import Dag, Deployment
from backfills.planning.facts import PlanIssue
from backfills.planning.request import Mode


def _text(label: str, help_text: str = "", **attrs: str) -> forms.CharField:
    widget = forms.Textarea(attrs) if "rows" in attrs else forms.TextInput({"autocomplete": "off", **attrs})
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


def _choice(label: str, choices: Mapping[str, str]) -> forms.ChoiceField:
    return forms.ChoiceField(label=label, choices=list(choices.items()), required=False)


class BackfillForm(forms.Form):
    deployment = _choice("Deployment", {})
    dag = _text("DAG", list="dag-names", placeholder="Type to search")
    from_date = _text("From", placeholder="2026-05-13")
    to_date = _text("To", "A date alone includes that whole day.", placeholder="13 May 2026 18:00")
    zone = _text("Time zone", list="zone-names")
    # Set by the page once the user has typed a zone, which a change of DAG then leaves alone.
    is_zone_typed = forms.CharField(required=False, widget=forms.HiddenInput)
    dates = _text("Or a list of dates", "One per line, or separated by commas or semicolons.", rows="2")
    direction = _choice("Direction", {"forward": "Oldest first", "reverse": "Newest first"})
    max_active_runs = _text("Max active runs", inputmode="numeric", placeholder="10")
    reprocess = _choice(
        "Reprocess", {"none": "None: only missing dates", "failed": "Failed dates too", "completed": "Every date"}
    )
    stop_after_failures = _text(
        "Stop after failures", "Blank: 1 at a cap of one, otherwise never. 0: never.", inputmode="numeric"
    )
    use_all_slots = forms.BooleanField(label="Leave no run free for the DAG's schedule", required=False)
    conf = _text("Conf", "A JSON object, checked against the DAG's params.", rows="3", spellcheck="false")
    run_on_latest = _choice(
        "Re-runs use", {"": "Airflow's default version", "yes": "The latest DAG version", "no": "Their own DAG version"}
    )
    note = _text("Note", placeholder="Why this backfill is needed")

    def __init__(
        self,
        typed: Mapping[str, str],
        deployments: Iterable[Deployment],
        blockers: Iterable[PlanIssue],
        warnings: Iterable[PlanIssue] = (),
    ) -> None:
        super().__init__(initial=dict(typed))
        self.mode = typed.get("mode") or Mode.NATIVE
        field = self.fields["deployment"]
        assert isinstance(field, forms.ChoiceField)
        field.choices = [(each.name, each.name) for each in deployments]
        self.blockers: dict[str, list[PlanIssue]] = {}
        for blocker in blockers:
            self.blockers.setdefault(blocker.field, []).append(blocker)
        for name in self.blockers.keys() & self.fields.keys():
            self.fields[name].widget.attrs |= {"aria-invalid": "true", "aria-describedby": f"id_{name}_error"}
        # These say how the dates were read, which may be what the blocker comes from.
        self.warnings = [each for each in warnings if each.field == "zone" or each.code == "left_out"]


def default_zone(dag: Dag | None) -> str:
    return str((dag and dag.definition.zone) or "UTC")


def default_conf(dag: Dag | None) -> str:
    defaults = dag.definition.param_defaults if dag else {}
    return json.dumps(defaults, indent=2, ensure_ascii=False) if defaults else ""
