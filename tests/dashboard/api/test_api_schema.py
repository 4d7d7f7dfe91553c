"""Schemathesis makes up calls from the OpenAPI document, and holds the answers against it."""

import os
import subprocess
import sys
from pathlib import Path

from backfills.models import Action, Backfill, Deployment, Finding
from tests.support.airflow_database import backfill_id

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Unset: a short seeded run. Set: that many examples of each operation, and edge values too.
EXAMPLES = os.environ.get("TEST_API_EXAMPLES")


def test_no_call_gets_a_500_or_an_undocumented_answer(live_server, api, restore, tmp_path):
    restore("af332_2_open")
    # No loop runs here, so writes are accepted and nothing is ever sent to this address.
    Deployment.objects.update(api_url=live_server.url)
    action = api.post(f"/backfills/{Backfill.objects.get(airflow_id=backfill_id('pause_bf')).pk}/resume")
    typed = {"deployment": "production", "dag_id": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}
    real = {
        "backfills": action["backfill"],
        "actions": action["id"],
        "plans": api.post("/plans", typed)["id"],
        "findings": Finding.objects.filter(kind="stranded_runs").first().pk,
    }
    # Made-up ids would get little further than a 404.
    config = [
        f'[[operations]]\ninclude-path-regex = "/{name}/"\nparameters = {{ "path.id" = {pk} }}\n'
        for name, pk in real.items()
    ]
    (tmp_path / "schemathesis.toml").write_text("".join(config))
    effort = ["--max-examples", EXAMPLES] if EXAMPLES else ["--max-examples=4", "--seed=1", "--phases=examples,fuzzing"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{live_server.url}/api/v1/openapi.json"]
    command += [f"--header=Authorization: Bearer {api.secret}", f"--checks={CHECKS}", *effort]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1800 if EXAMPLES else 300)

    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert Action.objects.filter(kind="cancel").exists()
