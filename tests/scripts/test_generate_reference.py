import pytest

from scripts.generate_reference import DOCS_DIRECTORY, PAGES


@pytest.mark.parametrize("page_name", PAGES)
def test_page_is_current(page_name):
    expected = PAGES[page_name]()
    assert (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8") == expected, "python -m scripts.generate_reference"
