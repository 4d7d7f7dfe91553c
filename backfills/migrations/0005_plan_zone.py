from typing import Any

from django.db import migrations, models


def read_definitions_again(apps: Any, schema_editor: Any) -> None:
    """Stored definitions lack the DAG's zone, and the mirror reads only those that it takes to have changed."""
    apps.get_model("backfills", "Dag").objects.using(schema_editor.connection.alias).update(defined_at=None)


class Migration(migrations.Migration):
    dependencies = [
        ("backfills", "0004_api_state_and_kept_actions"),
    ]

    operations = [
        migrations.AddField(
            model_name="plan",
            name="can_be_ordered",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="plan",
            name="dag_zone",
            field=models.CharField(blank=True, default="", help_text="Blank where it is not known.", max_length=100),
        ),
        migrations.AddField(
            model_name="plan",
            name="is_zone_inferred",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="plan",
            name="range_start",
            field=models.DateTimeField(help_text="Set where Airflow reads the bounds as wall time.", null=True),
        ),
        migrations.RunPython(read_definitions_again, migrations.RunPython.noop),
    ]
