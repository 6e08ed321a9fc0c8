#!/usr/bin/python3
"""Steady HTTP/1.1, gRPC and DNS load, from clients that never retry.

load.py serve                    answers gRPC calls on port 50051, and echoes POSTs on 8000
load.py call WEB GRPC DNS STOP   calls those addresses until the file STOP exists, then reports
load.py gap WEB ONPREM STOP      reports the longest time without an answer from WEB
"""

import http.client
import http.server
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc

LONGEST_RUN = 400
PAUSE = 0.005
QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\3web\7default\3svc\7cluster\5local\0\0\1\0\1"


class EchoBody(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve() -> None:
    bodies = http.server.ThreadingHTTPServer(("0.0.0.0", 8000), EchoBody)
    threading.Thread(target=bodies.serve_forever, daemon=True).start()
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test", {"Echo": echo})])
    server.add_insecure_port("0.0.0.0:50051")
    server.start()
    server.wait_for_termination(4 * LONGEST_RUN)


class WrongAnswer(Exception):
    pass


def expect(answer: bytes, is_right: Callable[[bytes], bool]) -> None:
    if not is_right(answer):
        raise WrongAnswer(answer[:200])


def is_from_web(answer: bytes) -> bool:
    return answer.startswith(b"web-")


def repeat(step: Callable[[], None], stop: str) -> tuple[int, list[str]]:
    """How often the step was taken, and what went wrong."""
    count, failures, deadline = 0, [], time.monotonic() + LONGEST_RUN
    while not os.path.exists(stop) and time.monotonic() < deadline:
        count += 1
        try:
            step()
        except (WrongAnswer, OSError, http.client.HTTPException, grpc.RpcError) as error:
            failures.append(f"{time.strftime('%X')} {error!r}")
        time.sleep(PAUSE)
    return count, failures


def post(connection: http.client.HTTPConnection, keep: bool, sent: bytes | None = None) -> bytes:
    try:
        # nginx is sent no body. It would answer ahead of it, and the connection would then be relayed as TCP.
        connection.request("POST", "/", sent)
        body = connection.getresponse().read()
    except (OSError, http.client.HTTPException):
        connection.close()
        raise
    if not keep:
        connection.close()
    return body


def look_up(nameserver: str) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as resolver:
        resolver.settimeout(5)
        resolver.sendto(QUERY, (nameserver, 53))
        return resolver.recv(512)


def call(web: str, echoes: str, nameserver: str, stop: str) -> None:
    kept, fresh = (http.client.HTTPConnection(web, timeout=10) for _ in range(2))
    echo = grpc.insecure_channel(f"{echoes}:50051").unary_unary("/test/Echo")
    bodies, body = http.client.HTTPConnection(echoes, 8000, timeout=10), os.urandom(20_000)
    steps: dict[str, Callable[[], None]] = {
        "keep-alive": lambda: expect(post(kept, True), is_from_web),
        "new-connection": lambda: expect(post(fresh, False), is_from_web),
        "with-body": lambda: expect(post(bodies, True, body), lambda answer: answer == body),
        "gRPC": lambda: expect(echo(b"hello", timeout=10), lambda answer: answer == b"hello"),
        "DNS": lambda: expect(look_up(nameserver), lambda answer: answer.endswith(socket.inet_aton(web))),
    }
    with ThreadPoolExecutor(len(steps)) as threads:
        results = dict(zip(steps, threads.map(lambda step: repeat(step, stop), steps.values())))
    print(" ".join(f"{count} {name}" for name, (count, _) in results.items()))
    failures = [f"{name}: {failure}" for name, (_, failed) in results.items() for failure in failed]
    sys.exit("\n".join(failures[:10]) or None)


def gap(web: str, onprem: str, stop: str) -> None:
    answered = [time.monotonic()]
    service, external = (http.client.HTTPConnection(host, timeout=2) for host in (web, onprem))

    def step() -> None:
        expect(post(external, False), lambda answer: answer == b"on-prem")
        expect(post(service, True), is_from_web)
        answered.append(time.monotonic())

    _, failures = repeat(step, stop)
    answered.append(time.monotonic())
    print(round(1000 * max(after - before for before, after in zip(answered, answered[1:]))))
    sys.exit(next((failure for failure in failures if WrongAnswer.__name__ in failure), None))


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"serve": serve, "call": call, "gap": gap}
    commands[sys.argv[1]](*sys.argv[2:])
