"""Just enough HTTP/1.1 for mock servers and their clients: JSON bodies of a known length."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def receive(reader: asyncio.StreamReader) -> tuple[list[bytes], bytes]:
    """The words of a message's first line, and its body."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
    return head.split(b"\r", 1)[0].split(), await reader.readexactly(
        int(length[1]) if length else 0
    )


def message(start: bytes, body: bytes) -> bytes:
    headers = b"content-type: application/json\r\ncontent-length: %d" % len(body)
    return b"%b\r\n%b\r\n\r\n%b" % (start, headers, body)


async def serve(
    answer: Callable[[bytes, bytes], Awaitable[bytes]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Gives each request on a connection status 200 and `answer(path, body)`."""
    # Python 3.11 prints a trace for a connection's task that ends by being cancelled.
    with closing(writer), suppress(EOFError, ConnectionError, asyncio.CancelledError):
        while True:
            words, body = await receive(reader)
            writer.write(message(b"HTTP/1.1 200 OK", await answer(words[1].split(b"?")[0], body)))


async def post(streams: Streams, path: bytes, body: bytes) -> bytes:
    start = b"POST %b HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer key" % path
    streams[1].write(message(start, body))
    words, answer = await receive(streams[0])
    if words[1] != b"200":
        raise RuntimeError(f"{path!r} answered {words[1]!r} {answer!r}")
    return answer
