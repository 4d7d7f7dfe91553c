"""Two teams on a real Airflow: they sign in through a provider in Chromium, and their CI jobs wait for backfills."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx

from dashboard.demo.local_airflow import free_port
from tests.support.browser import browser_page
from tests.support.product import Product
from tests.support.provider import provider
from tests.support.smtp import MailServer, body
from tests.support.waiting import wait_for

TEAMS = {"ada": ("ledger", {"dag_tags": ["finance"]}), "bo": ("clickstream", {"dag_owners": ["growth"]})}
PAGES = "/ /?team=all /findings/?show=all /dags/ /activity/ /activity.csv /alerts/ /alerts/mail/ /backfills/new/"
LISTS = "/backfills?origin=all /findings?show=all /actions /links /marks /chains /silences"


def call(product, token, method, path, **options):
    return httpx.request(method, f"{product.url}/api/v1{path}", headers={"Authorization": f"Bearer {token}"}, **options)


def token_from(page):
    """Subscribes to everything, and makes a token."""
    page.goto("/alerts/")
    page.locator('[name="least_severity"]').select_option("info")
    page.get_by_role("button", name="Subscribe").click()
    page.get_by_text("Subscribed").wait_for()
    page.goto("/account/")
    page.get_by_label("What will use it").fill("CI")
    page.get_by_label("What will use it").press("Enter")
    return wait_for("the token", lambda: page.wait_for_timeout(100) or re.search(r"bfw_[\w-]{30,}", page.content()))[0]


def test_two_teams_and_their_ci_jobs(airflow, product, tmp_path):
    with provider() as login, MailServer() as mail, ThreadPoolExecutor() as threads:
        product.env |= login.env | {"EMAIL_URL": mail.url, "BACKFILLWATCH_ALERT_GRACE": "0"}
        port = str(free_port())
        for dag_id, _ in TEAMS.values():
            airflow.wait_for("the DAGs", lambda dag_id=dag_id: airflow.client.dag(dag_id))
            airflow.unpause(dag_id)
        airflow.connect_product(product.up("--port", port))
        admin, tokens, cookies = product.succeed("manage", "create_token", "admin").strip(), {}, {}
        for name, (_, scope) in TEAMS.items():
            team = {"role": "operator", "provider_groups": [f"{name}'s group"], **scope}
            wait_for(
                "its DAG", lambda n=name, t=team: call(product, admin, "PUT", f"/teams/{n}", json=t).json()["dags"]
            )
            login.describe(name, groups=team["provider_groups"])
            with browser_page(product.url) as page:
                page.goto("/")
                login.sign_in(page, name)
                tokens[name] = token_from(page)
                cookies[name] = {each["name"]: each["value"] for each in page.context.cookies()}

        (empty := tmp_path / "ci").mkdir()
        job = Product(empty)

        def create(name, dag_id, *flags):
            dates = ("--from", "2025-01-01", "--to", "2025-01-03")
            env = {"BACKFILLWATCH_SERVER": product.url, "BACKFILLWATCH_TOKEN": tokens[name], "HOME": str(empty)}
            return job.run("create", "production", dag_id, *dates, "--yes", "--wait", *flags, **env)

        airflow.failure_switch("clickstream", "2025-01-02").touch()
        good, failing = (
            threads.submit(create, "ada", "ledger", "--ordered"),
            threads.submit(create, "bo", "clickstream"),
        )
        wait_for(
            "both", lambda: all(call(product, each, "GET", "/backfills").json()["count"] for each in tokens.values())
        )
        assert product.stop() == 0
        product.up("--port", port)
        good, failing, refused = good.result(), failing.result(), create("ada", "clickstream")

        assert [each.returncode for each in (good, failing, refused)] == [0, 1, 2], (good, failing, refused)
        assert "2 January 2025 failed in task load: ValueError: source partition missing" in failing.stdout
        assert "Still trying" in good.stderr + failing.stderr and list(empty.iterdir()) == []
        assert {run.note for run in airflow.client.runs("ledger")} == {"Triggered by ada through backfillwatch."}

        wait_for("the mail", lambda: {each["To"] for each in mail.received} == {f"{n}@example.com" for n in TEAMS}, 120)
        for name, other in (("ada", "bo"), ("bo", "ada")):
            own, hidden = TEAMS[name][0], TEAMS[other][0]
            (theirs,) = call(product, tokens[other], "GET", "/backfills").json()["items"]
            browser = httpx.Client(base_url=product.url, cookies=cookies[name])
            seen = {
                "pages": [browser.get(url).raise_for_status().text for url in PAGES.split()],
                "lists": [call(product, tokens[name], "GET", path).raise_for_status().text for path in LISTS.split()],
                "mail": [body(each) for each in mail.received if each["To"] == f"{name}@example.com"],
            }
            assert {kind: (own in str(texts), hidden in str(texts)) for kind, texts in seen.items()} == dict.fromkeys(
                seen, (True, False)
            )
            assert browser.get(f"/backfills/{theirs['id']}/").status_code == 404
            assert call(product, tokens[name], "POST", f"/backfills/{theirs['id']}/retry", json={}).status_code == 404
