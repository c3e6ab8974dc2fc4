"""The source files that a page names exist, and so do the pages that the source names."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, name_of, tokens_of

SOURCE = ROOT / "src/shardwise"
PATH = re.compile(r"[\w/]+(/|\.py)")
# The user's files, and those of other projects.
NOT_OURS = {"task.py", "plain.py", "train.py", "predict.py", "FILE.py", "base/", "plans/"}
NOT_OURS |= {"zero_to_fp32.py", "torch/_inductor/comm_analysis.py"}


def paths_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if child.type == "code_inline":
                yield from (word for word in child.content.split() if PATH.fullmatch(word))


def exists(page, path):
    """A path starts at the repository, the page or the package. A bare name may be any module."""
    if any((folder / path).exists() for folder in (ROOT, page.parent, SOURCE)):
        return True
    return "/" not in path and any(SOURCE.rglob(path))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_named_source_paths_exist(page):
    assert [path for path in paths_of(page) if path not in NOT_OURS and not exists(page, path)] == []


def test_pages_named_in_the_source_exist():
    texts = (path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    named = {page for text in texts for page in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
