import pytest

from shardwise.rules import registry


@pytest.fixture
def own_rules(monkeypatch):
    """The rules that a test registers end with it."""
    monkeypatch.setattr(registry, "_TABLE", registry.registered())
