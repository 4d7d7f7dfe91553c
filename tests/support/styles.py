import re


def assert_styled(browser, url, words):
    """The page has the words, and every stylesheet and script that it names is served."""
    page = browser.get(url)
    assert page.status_code == 200 and words in page.text
    files = set(re.findall(r'(?:href|src)="(/static/[^"]+)"', page.text))
    assert any(name.endswith(".css") for name in files)
    for name in files:
        file = browser.get(name)
        assert file.status_code == 200 and file.content, name
        assert file.headers["Content-Type"].startswith("text/css") == name.endswith(".css")
