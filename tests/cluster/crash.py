#!/usr/bin/python3
"""Kills or freezes a node's agent again and again, while a pod looks a name up. It runs on the node.

crash.py NETNS kill|freeze|freeze-worker TIMES

It prints two times in milliseconds: the longest with no right answer, and the longest until another agent answered.
"""

import ctypes
import glob
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 30
QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\3foo\7default\3svc\7cluster\5local\0\0\1\0\1"
# The Service is under an exclusion, so this alias is the only answer that reaches it.
RIGHT_ANSWER = socket.inet_aton("242.0.121.215")
CLONE_NEWNET = 0x40000000
PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4206, 0x4207
ALL_CHILDREN = 0x40000000

libc = ctypes.CDLL(None)


def socket_in(netns: str) -> socket.socket:
    with open("/proc/self/ns/net") as own, open(netns) as pod:
        libc.setns(pod.fileno(), CLONE_NEWNET)
        resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        libc.setns(own.fileno(), CLONE_NEWNET)
    resolver.settimeout(0.05)
    return resolver


def agent() -> int | None:
    found = re.search(r"pid=(\d+)", subprocess.check_output(["ss", "-Htlnp", "sport = 9440"], text=True))
    return int(found[1]) if found else None


def page(path: str) -> bytes:
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:9440{path}", timeout=0.2).read()
    except OSError:
        return b""


def is_right(resolver: socket.socket) -> bool:
    try:
        resolver.sendto(QUERY, ("10.0.0.10", 53))
        answer = resolver.recv(512)
    except OSError:
        return False
    if answer.endswith(socket.inet_aton("10.0.121.215")):
        sys.exit("a lookup led to the wrong host")
    return answer.endswith(RIGHT_ANSWER)


def freeze_worker(pid: int) -> None:
    names = {open(f"{task}/comm").read(): int(os.path.basename(task)) for task in glob.glob(f"/proc/{pid}/task/*")}
    worker = names["worker-0\n"]
    if libc.ptrace(PTRACE_SEIZE, worker, 0, 0) or libc.ptrace(PTRACE_INTERRUPT, worker, 0, 0):
        sys.exit("cannot freeze the worker")
    signal.alarm(PATIENCE)
    while os.WIFSTOPPED(os.waitpid(worker, ALL_CHILDREN)[1]):
        pass
    signal.alarm(0)


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"timed out: {what}")
        time.sleep(0.02)


def recovery(fault: str) -> float:
    old, start = agent(), time.monotonic()
    assert old is not None
    if fault == "freeze-worker":
        freeze_worker(old)
    else:
        os.kill(old, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    wait_until("there is another agent", lambda: agent() not in (old, None))
    wait_until("it answers", lambda: re.search(rb"\nrhumb_dns_queries_total [1-9]", page("/metrics")))
    took = time.monotonic() - start
    wait_until("it is ready", lambda: page("/ready"))
    return took


def look_up(resolver: socket.socket, over: threading.Event) -> float:
    """The longest time with no right answer, until there has been one after the end."""
    longest, last, deadline = 0.0, time.monotonic(), time.monotonic() + 10 * PATIENCE
    while time.monotonic() < deadline:
        is_last = over.is_set()
        if is_right(resolver):
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
            if is_last:
                return longest
        time.sleep(0.01)
    sys.exit("lookups are still failing")


def main(netns: str, fault: str, times: str) -> None:
    over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        gap = thread.submit(look_up, socket_in(netns), over)
        try:
            slowest = max(recovery(fault) for _ in range(int(times)))
        finally:
            over.set()
        print(round(1000 * gap.result()), round(1000 * slowest))


if __name__ == "__main__":
    main(*sys.argv[1:])
