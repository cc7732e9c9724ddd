"""An HTTP proxy on loopback that makes a good server distant or unreliable.

    with FaultProxy(s3.endpoint, latency_s=0.03, throttle=0.05) as proxy:
        options = s3.storage_options | {"endpoint_url": proxy.endpoint}

It runs in a process of its own, so it shares no GIL, thread or socket with what is measured.
"""

import asyncio
import contextlib
import json
import random
import re
import socket
import struct
import subprocess
import sys
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Faults:
    """The first five are shares of requests, from 0 to 1."""

    throttle: float = 0.0
    """Answered with 503 SlowDown."""
    forbid: float = 0.0
    """Answered with 403 AccessDenied."""
    cut: float = 0.0
    """Closed half-way through the body."""
    reset: float = 0.0
    """Reset without an answer."""
    stall: float = 0.0
    """Never answered."""
    script: list = field(default_factory=list)
    """What the next requests meet, by the names above, "hang" (a stall in mid-body) or "ok"."""
    only: str = ""
    """A regular expression. Requests whose line and headers do not hold it meet no fault."""
    latency_s: float = 0.0
    bytes_per_s: float | None = None
    """For each connection."""
    seed: int = 0


class FaultProxy:
    """Runs for the length of a `with` block. Keyword arguments are the fields of `Faults`."""

    def __init__(self, upstream, **faults):
        self._upstream = urlsplit(upstream)
        if self._upstream.hostname != "127.0.0.1":
            raise ValueError(f"The proxy serves only 127.0.0.1, not {upstream}.")
        self._faults = Faults(**faults)

    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(self._upstream.port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self._ask(asdict(self._faults))
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def set(self, **faults):
        """Change some faults, and start their random sequence again."""
        self._faults = replace(self._faults, **{"script": [], **faults})
        self._ask(asdict(self._faults))

    def counts(self):
        """Totals of `requests`, `ranges`, `body_bytes` and each fault by name.

        `connections` is how many are open now, and `peak_connections` the most there have been.
        """
        return Counter(self._ask(None))

    def _ask(self, faults):
        print(json.dumps(faults), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


_REFUSALS = {"throttle": (503, "SlowDown"), "forbid": (403, "AccessDenied")}


class _Relay:
    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.loop = asyncio.get_running_loop()
        self.counts = Counter()
        self.configure(Faults())

    def configure(self, faults):
        self.faults = faults
        self.random = random.Random(faults.seed)

    def choose_fault(self, head):
        self.counts["requests"] += 1
        self.counts["ranges"] += b"\r\nrange:" in head.lower()
        if not re.search(self.faults.only, head.decode("latin-1")):
            return "ok"
        if self.faults.script:
            return self.faults.script.pop(0)
        draw = self.random.random()
        for name in ("throttle", "forbid", "cut", "reset", "stall"):
            if (draw := draw - getattr(self.faults, name)) < 0:
                return name
        return "ok"

    async def accept(self, listener):
        async with asyncio.TaskGroup() as tasks:
            while True:
                client, _ = await self.loop.sock_accept(listener)
                tasks.create_task(self.serve(client))

    async def serve(self, client):
        counts = self.counts
        counts["connections"] += 1
        counts["peak_connections"] = max(counts["peak_connections"], counts["connections"])
        with client, socket.socket() as server, contextlib.suppress(OSError):
            server.setblocking(False)
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.loop.sock_connect(server, ("127.0.0.1", self.upstream_port))
            pending = []  # The fault for the reply that is due. Clients do not pipeline.
            pumps = [
                asyncio.create_task(self.pump_requests(client, server, pending)),
                asyncio.create_task(self.pump_replies(client, server, pending)),
            ]
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)
        counts["connections"] -= 1

    async def pump_requests(self, client, server, pending):
        data, unsent = b"", 0
        while chunk := await self.loop.sock_recv(client, 1 << 16):
            if unsent > 0:  # The body of an upload.
                unsent -= len(chunk)
                await self.loop.sock_sendall(server, chunk)
                continue
            data += chunk
            head, complete, body = data.partition(b"\r\n\r\n")
            if not complete:
                continue
            request, data, unsent = data, b"", _content_length(head) - len(body)
            fault = self.choose_fault(head)
            self.counts[fault] += 1
            if self.faults.latency_s:
                await asyncio.sleep(self.faults.latency_s)
            if fault == "reset":
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            if fault in _REFUSALS:
                await self.loop.sock_sendall(client, _refusal(head, *_REFUSALS[fault]))
                if unsent:
                    return
            elif fault != "stall":
                pending.append(fault)
                await self.loop.sock_sendall(server, request)

    async def pump_replies(self, client, server, pending):
        buffer = memoryview(bytearray(1 << 18))
        fault, left = "ok", None
        while count := await self.loop.sock_recv_into(server, buffer):
            start = 0
            if pending:
                fault = pending.pop()
                head = bytes(buffer[: min(count, 4096)]).partition(b"\r\n\r\n")[0]
                start = min(count, len(head) + 4)
                left = None if fault == "ok" else _content_length(head) // 2
            if left is not None:
                count = min(count, start + left)
                left -= count - start
            if self.faults.bytes_per_s:
                await asyncio.sleep(count / self.faults.bytes_per_s)
            self.counts["body_bytes"] += count - start
            await self.loop.sock_sendall(client, buffer[:count])
            if left == 0:
                if fault == "hang":
                    await asyncio.Event().wait()
                return


def _content_length(head):
    length = re.search(rb"\r\ncontent-length: *(\d+)", head.lower())
    return int(length[1]) if length else 0


def _refusal(request_head, status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>"
    head = f"HTTP/1.1 {status} {code}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head if request_head.startswith(b"HEAD") else head + body).encode()


async def _main(upstream_port):
    relay = _Relay(upstream_port)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setblocking(False)
    accepting = asyncio.create_task(relay.accept(listener))
    print(listener.getsockname()[1], flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):  # Ends with the parent.
        if faults := json.loads(line):
            relay.configure(Faults(**faults))
        print(json.dumps(relay.counts), flush=True)
    accepting.cancel()


if __name__ == "__main__":
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    asyncio.run(_main(int(sys.argv[1])))
