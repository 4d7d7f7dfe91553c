import csv
import io

from backfills.models import BackfillRun


def test_csv_and_json_hold_every_ordinal_and_no_formula(admin_client, restore):
    backfill = restore("af332_2_open").backfill("skipped")
    BackfillRun.objects.filter(ordinal=3).update(partition_key='=HYPERLINK("x"),\n"y"')

    response = admin_client.get(f"/backfills/{backfill.pk}/runs.csv")
    rows = list(csv.DictReader(io.StringIO(response.content.decode())))
    runs = admin_client.get(f"/backfills/{backfill.pk}/runs.json").json()["runs"]

    assert response["Content-Disposition"] == 'attachment; filename="customers_export-17.csv"'
    assert len(rows) == len(runs) == backfill.total
    assert (rows[0]["outcome"], rows[0]["skip_reason"], runs[0]["run_id"]) == ("skipped", "already exists", None)
    assert (rows[2]["partition_key"], runs[2]["partition_key"]) == ('\'=HYPERLINK("x"),\n"y"', '=HYPERLINK("x"),\n"y"')
