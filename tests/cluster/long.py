#!/usr/bin/python3
"""Connections that last: a psql transaction, a WebSocket, a Redis subscription and a checksummed stream.

long.py serve                     serves the WebSocket on port 8765, and the stream on 9000
long.py hold ADDRESS OPEN STOP    opens all four, makes the file OPEN, and uses them until the file STOP exists
"""

import asyncio
import hashlib
import os
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator

import websockets

LONGEST_RUN = 400
PAUSE = 0.05
CHUNK_BYTES = 1 << 16
DIGEST_BYTES = 32


async def serve() -> None:
    async def echo(socket: websockets.WebSocketServerProtocol) -> None:
        async for message in socket:
            await socket.send(message)

    async def stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Sends random bytes until the client ends its own stream, and then their digest."""
        digest, ended = hashlib.sha256(), asyncio.ensure_future(reader.read())
        while not ended.done():
            chunk = os.urandom(CHUNK_BYTES)
            digest.update(chunk)
            writer.write(chunk)
            await writer.drain()
            await asyncio.sleep(0)
        writer.write(digest.digest())
        writer.close()

    async with websockets.serve(echo, "0.0.0.0", 8765), await asyncio.start_server(stream, "0.0.0.0", 9000):
        await asyncio.sleep(4 * LONGEST_RUN)


def check(got: object, wanted: object) -> None:
    if got != wanted:
        raise ValueError(f"got {got!r}, wanted {wanted!r}")


async def line(output: asyncio.StreamReader | None) -> str:
    assert output is not None
    return (await asyncio.wait_for(output.readline(), 30)).decode().strip()


async def transaction(address: str, steps: AsyncIterator[int]) -> str:
    psql = await asyncio.create_subprocess_exec(
        "psql", "-XAtq", f"postgresql://shop@{address}/postgres", stdin=PIPE, stdout=PIPE
    )
    assert psql.stdin is not None
    # The table is gone unless the same session and the same transaction go on.
    psql.stdin.write(b"begin; create temporary table t (n int) on commit drop;\n")
    async for step in steps:
        psql.stdin.write(b"insert into t values (1); select count(*) from t;\n")
        check(await line(psql.stdout), str(step))
    check(await psql.communicate(b"commit; select 'done';\n\\q\n"), (b"done\n", None))
    return f"{step} inserts"


async def websocket(address: str, steps: AsyncIterator[int]) -> str:
    async with websockets.connect(f"ws://{address}:8765") as socket:
        async for step in steps:
            await socket.send(str(step))
            check(await asyncio.wait_for(socket.recv(), 30), str(step))
    return f"{step} WebSocket messages"


async def subscription(address: str, steps: AsyncIterator[int]) -> str:
    redis = await asyncio.create_subprocess_exec("redis-cli", "-h", address, "subscribe", "news", stdout=PIPE)
    try:
        check([await line(redis.stdout) for _ in range(3)], ["subscribe", "news", "1"])
        replies, publisher = await asyncio.open_connection(address, 6379)
        async for step in steps:
            publisher.write(f"PUBLISH news {step}\r\n".encode())
            check(await line(replies), ":1")
            check([await line(redis.stdout) for _ in range(3)], ["message", "news", str(step)])
    finally:
        redis.kill()
        await redis.wait()
    return f"{step} Redis messages"


async def bulk(address: str, steps: AsyncIterator[int]) -> str:
    """It reads more slowly than the server writes, so every buffer on the way is full."""
    reader, writer = await asyncio.open_connection(address, 9000)
    digest = hashlib.sha256()
    async for step in steps:
        digest.update(await asyncio.wait_for(reader.readexactly(4 * CHUNK_BYTES), 30))
    writer.write_eof()
    rest = await asyncio.wait_for(reader.read(), 60)
    digest.update(rest[:-DIGEST_BYTES])
    check(rest[-DIGEST_BYTES:], digest.digest())
    return f"{(step * 4 * CHUNK_BYTES + len(rest)) >> 20} MiB"


async def hold(address: str, opened: str, stop: str) -> None:
    kinds = [transaction, websocket, subscription, bulk]
    working, deadline = [], time.monotonic() + LONGEST_RUN

    async def steps() -> AsyncIterator[int]:
        step = 1
        yield step
        working.append(True)
        if len(working) == len(kinds):
            open(opened, "w").close()
        while not os.path.exists(stop) and time.monotonic() < deadline:
            await asyncio.sleep(PAUSE)
            step += 1
            yield step

    print(" ".join(await asyncio.gather(*(kind(address, steps()) for kind in kinds))))


if __name__ == "__main__":
    asyncio.run(serve() if sys.argv[1] == "serve" else hold(*sys.argv[2:]))
