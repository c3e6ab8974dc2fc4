"""A rank's status port and shared memory, given input that no rank of its job sent."""

import os
import socket

import pytest

import shardwise as sw
from shardwise.comm.status import StatusChannel
from shardwise.comm.transports import segments


def test_the_status_port_parses_nothing_without_the_secret():
    channel = StatusChannel("127.0.0.1", lambda question: question)
    channel.endpoints = [channel.endpoint]
    try:
        with socket.create_connection(tuple(channel.endpoint[:2]), 10) as connection:
            connection.sendall(b"[" * 5000 + b"\n")  # Too deep for the parser.
        assert channel.ask(0, {"step": 1}) == {"step": 1}
    finally:
        channel.close()


@pytest.mark.skipif(not segments.SUPPORTED, reason="needs Linux")
def test_only_a_segment_is_mapped(tmp_path):
    segment = segments.create(8)
    assert os.fstat(segment.key.descriptor).st_mode & 0o777 == 0o600
    assert segments.attach(segment.key).tolist() == [0] * 8

    (tmp_path / "thesis").write_bytes(b"precious")
    with (tmp_path / "thesis").open("rb") as file:
        key = segments.Key(os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino, 8)
        with pytest.raises(sw.BackendUnavailable, match="not the shared segment"):
            segments.attach(key)
