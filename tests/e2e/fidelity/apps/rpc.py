"""A gRPC server and its clients. The first argument names the one to run."""

import collections
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

PINGS = [("grpc.http2.max_pings_without_data", 0), ("grpc.keepalive_permit_without_calls", 1)]
EAGER = [("grpc.keepalive_time_ms", 1000), ("grpc.keepalive_timeout_ms", 1000)]


def serve(address, manner="tolerant"):
    def hold(request, context):
        context.add_callback(lambda: print("ended", flush=True))
        yield b"held"
        time.sleep(100)

    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Hold": grpc.unary_stream_rpc_method_handler(hold),
    }
    options = {
        "tolerant": PINGS + [("grpc.http2.max_ping_strikes", 0)],
        "pinging": PINGS + EAGER,
        "strict": [],
    }[manner]
    server = grpc.server(ThreadPoolExecutor(8), options=options)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t.T", methods)])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination(110)


def connect(target, *options):
    usual = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]
    return grpc.insecure_channel(target, usual + list(options))


def echo(channel, **how):
    try:
        return channel.unary_unary("/t.T/Echo")(b"OK", timeout=40, **how).decode()
    except grpc.RpcError as error:
        return error.code().name


def wait(target):
    """Makes a call that waits for the server, once for each line of input."""
    channel = connect(target)
    for _ in sys.stdin:
        print(echo(channel, wait_for_ready=True), flush=True)


def spread(members):
    """Balances over a list of addresses, which is also the calls' authority."""
    channel = connect(f"ipv4:{members}", ("grpc.lb_policy_name", "round_robin"))
    print(dict(collections.Counter(echo(channel) for _ in range(100))))


def hold(target, manner):
    """Keeps a stream open, and says how it ends."""
    channel = connect(target, *(PINGS + EAGER if manner == "pinging" else []))
    try:
        for message in channel.unary_stream("/t.T/Hold")(b"", timeout=40):
            print(message.decode(), flush=True)
    except grpc.RpcError as error:
        print(error.code().name, flush=True)


{"serve": serve, "wait": wait, "spread": spread, "hold": hold}[sys.argv[1]](*sys.argv[2:])
