"""The manual's relative links lead to files and headings that exist."""

import pytest

from tests.docs.pages import PAGES, PROJECT, anchors, relative_links


@pytest.mark.parametrize("page", [*PAGES, PROJECT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {PROJECT / link for link in relative_links(readme)}
    assert set(others) - linked == set()
