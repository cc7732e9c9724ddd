"""What a process holds, and waiting for a condition rather than for the clock."""

import os
import threading
import time


def held():
    """Return the live threads and the number of open descriptors."""
    return set(threading.enumerate()), len(os.listdir("/dev/fd"))


def holds_no_more_than(before):
    threads, descriptors = held()
    return threads <= before[0] and descriptors <= before[1]


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
