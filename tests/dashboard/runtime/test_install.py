"""A git URL gives a working command. test_demo.py does the same for a wheel."""

import pytest

from tests.support.installing import ROOT, git_url, install
from tests.support.styles import assert_styled

pytestmark = pytest.mark.servers


def test_it_installs_outside_the_checkout_and_serves_styled_pages(product, tmp_path, monkeypatch):
    install(git_url(tmp_path), product, monkeypatch)

    browser = product.up().signed_in()

    assert_styled(browser, "/", "Connect Airflow")
    assert_styled(browser, "/admin/", "Deployments")
    assert_styled(browser, "/api/v1/docs", "swagger")
    commands = [each for each in product.descendants().values() if not each.startswith("/bin/sh ")]
    assert commands and all(str(tmp_path / "tools") in each and str(ROOT / ".venv") not in each for each in commands)
    assert list((tmp_path / "tools").glob("**/backfillwatch-*.dist-info/licenses/LICENSE"))
