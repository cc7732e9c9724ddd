"""Stops this process from looking up or connecting to any machine but this one."""

import contextlib
import ipaddress
import socket


def is_this_machine(host):
    """Decide without sending anything: only an address of our own can be bound."""
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    with contextlib.suppress(ValueError, OSError):
        family = socket.AF_INET if ipaddress.ip_address(host).version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
        return True
    return False


def confine(patch):
    """Holds for Python's sockets, whichever library opens them, but not in a spawned child."""

    def guard(owner, name, host_of):
        unguarded = getattr(owner, name)

        def guarded(*arguments, **options):
            if not is_this_machine(host := host_of(*arguments, **options)):
                raise PermissionError(f"Tests may not reach {host}.")
            return unguarded(*arguments, **options)

        patch.setattr(owner, name, guarded)

    guard(socket, "getaddrinfo", lambda host, *_, **__: host)
    for name in ("connect", "connect_ex"):  # A Unix socket's address is no tuple.
        guard(socket.socket, name, lambda _, to: to[0] if isinstance(to, tuple) else None)
