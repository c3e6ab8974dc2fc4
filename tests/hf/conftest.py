import pytest


@pytest.fixture
def base(tmp_path):
    """A folder with the scripts' pretrained model in it."""
    from tests.hf import scripts

    scripts.llama().save_pretrained(tmp_path / "base")
    return tmp_path
