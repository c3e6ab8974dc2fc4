"""The page on errors has every error, and quotes messages that exist."""

import ast
import re

import shardwise as sw
from tests.docs.pages import ROOT

PAGE = (ROOT / "docs/errors.md").read_text(encoding="utf-8")


def test_every_error_is_there():
    errors = [name for name in dir(sw.errors) if not name.startswith("_")]
    assert [name for name in errors if not re.search(rf"`(sw\.)?{name}`", PAGE)] == []


def test_quoted_messages_exist():
    trees = (ast.parse(path.read_bytes()) for path in ROOT.glob("src/**/*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(value for value in constants if isinstance(value, str))
    quotes = re.findall(r"^\| `([^`]+)` \|", PAGE, re.MULTILINE)
    assert quotes
    assert [part for quote in quotes for part in quote.split(" … ") if part not in texts] == []
