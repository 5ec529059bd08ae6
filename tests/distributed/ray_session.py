"""A pytest plugin: one private Ray for the whole session, in the namespace made for it."""

import fcntl
import os
import socket
import struct

import pytest

from replaykit.distributed import connect

SET_INTERFACE_FLAGS, UP = 0x8914, 1


@pytest.fixture(scope="session", autouse=True)
def private_ray():
    if os.environ.get("REPLAYKIT_TEST_NAMESPACE"):
        with socket.socket() as handle:
            fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    with connect(cpus=2):
        yield
