from tests import reference_page


def test_the_reference_page_is_current():
    current = reference_page.PAGE.read_text(encoding="utf-8") == reference_page.text()
    assert current, "run `python -m tests.reference_page`"
