"""The guard that keeps tests on this machine, tried on a stand-in that sends nothing."""

import socket

import pytest

from tests.support.loopback import confine


def test_only_this_machine_is_looked_up(monkeypatch):
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, _port: asked.append(host))
    confine(monkeypatch)
    socket.getaddrinfo("127.0.0.1", 80)
    with pytest.raises(PermissionError):
        socket.getaddrinfo("elsewhere.invalid", 80)
    assert asked == ["127.0.0.1"]
