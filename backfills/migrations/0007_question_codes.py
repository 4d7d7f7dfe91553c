import re
from typing import Any

from django.db import migrations

# The questions as earlier releases worded them, and their codes.
CODES = {
    r"The answer to the request was lost, and no such backfill has appeared in Airflow\. Send it again\?": (
        "create_again"
    ),
    r"The answer to clearing (.*) was lost, and it has not moved\. Clear it again\?": r"clear_again:\1",
    r"The DAG's next run has not moved past the range\. Is the DAG processor running\? Keep waiting\?": (
        "keep_waiting_for_parse"
    ),
}


def code_of(question: str) -> str | None:
    for pattern, code in CODES.items():
        if match := re.fullmatch(pattern, question, re.DOTALL):
            return match.expand(code)
    return None


def give_questions_codes(apps: Any, schema_editor: Any) -> None:
    """Gives a code to each open question, and to each consent that has not been acted on."""
    actions = apps.get_model("backfills", "Action").objects.using(schema_editor.connection.alias)
    for action in list(actions.filter(finished_at=None)):
        if code := code_of(action.memory.get("consent", "")):
            action.memory["consent"] = code
        if action.state == "asking" and (code := code_of(action.message)):
            action.memory["question"] = code
        actions.filter(pk=action.pk).update(memory=action.memory)


class Migration(migrations.Migration):
    dependencies = [("backfills", "0006_unread_backfills")]

    operations = [migrations.RunPython(give_questions_codes, migrations.RunPython.noop)]
