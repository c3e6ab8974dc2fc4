"""Files that are given as a hostfile by mistake."""

from pathlib import Path

import pytest

from shardwise.errors import UsageError
from shardwise.launch.hosts import Hostfile


def test_a_huge_file_is_refused_unread(tmp_path: Path) -> None:
    with (tmp_path / "hosts").open("wb") as file:
        file.truncate(200 << 20)

    with pytest.raises(UsageError) as caught:
        Hostfile.read(tmp_path / "hosts")
    assert len(str(caught.value)) < 400
    assert "larger than the limit of 16 MiB" in str(caught.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (bytes(1 << 20), "line 1 has a NUL"),
        (b"node1\n" + b"\x01" * (1 << 20), "line 2 of"),
        (b"node1 slots=" + b"9" * 10_000, "line 1 of"),
        ("node1\n# Salle Émile".encode("cp1252"), "line 2 has the byte 0xc9. Save it as UTF-8"),
        ("node1".encode("utf-16-le"), "Save it as UTF-8"),
    ],
    ids=["nuls", "long line", "long number", "cp1252", "utf-16 with no mark"],
)
def test_a_message_quotes_only_a_little(tmp_path: Path, data: bytes, words: str) -> None:
    (tmp_path / "hosts").write_bytes(data)

    with pytest.raises(UsageError, match=words) as caught:
        Hostfile.read(tmp_path / "hosts")
    assert len(str(caught.value)) < 400
