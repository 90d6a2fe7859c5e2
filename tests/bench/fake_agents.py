"""Stands in for `srun` and all the agents that it would start, in one process.

It speaks node-agent/src/wire, and answers for the engines. `scale.py` puts it on PATH.
"""

import asyncio
import atexit
import hmac
import ipaddress
import json
import os
import re
import resource
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import tiny_http

NETWORK = ipaddress.ip_network("10.9.0.0/16")
ENDPOINT_PORT, DOOR_PORT = 8000, 7000
DOOR_PREAMBLE_BYTES = 32 + 5
GPUS = [str(gpu) for gpu in range(8)]
ANSWERS = {
    b"/v1/models": b'{"data":[{"id":"M"}]}',
    b"/v1/completions": b'{"choices":[{"text":"x"}],"usage":{"completion_tokens":1}}',
}


def protocol() -> int:
    source = Path(__file__).resolve().parents[2] / "control/src/messages.rs"
    (number,) = re.findall(r"const PROTOCOL: u32 = (\d+)", source.read_text())
    return int(number)


async def engine(path: bytes, _: bytes) -> bytes:
    return ANSWERS.get(path, b"")


async def door(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.readexactly(DOOR_PREAMBLE_BYTES)
    await tiny_http.serve(engine, reader, writer)


async def listen(listener: Any) -> None:
    """Opens the port of an engine that the supervisor reaches without a door."""
    serve = partial(tiny_http.serve, engine)
    if listener == "Endpoint":
        await asyncio.start_server(serve, "127.0.0.1", ENDPOINT_PORT, backlog=4096)
    else:
        scratch = Path(listener["Unix"]).parent
        scratch.mkdir()
        atexit.register(shutil.rmtree, scratch)
        await asyncio.start_unix_server(serve, listener["Unix"])


def answers(order: Any, address: str) -> list[Any]:
    match order:
        case "Survey":
            report = {"interfaces": [{"name": "eth0", "address": address}], "holders": {}}
            sizes = {"cpus": 64, "shared_memory_mb": 64_000, "open_files": 65_536}
            return [{"Report": {"gpus": GPUS, "gpus_wide": GPUS, **report, **sizes}}]
        case {"Claim": claim}:
            ports = list(range(20_000, 20_000 + claim["ports"]))
            return [{"Claimed": {"ports": ports, "door": DOOR_PORT, "spare": {}}}]
        case {"Reach": _}:
            return ["Reached"]
        case {"Stop": {"id": launch}}:
            exited = {"id": launch, "end": {"Status": 0}, "last_line": "", "was_asked": True}
            return [{"Exited": exited}, {"Gone": launch}]
    return []


async def agent(node: str, number: int, version: int) -> None:
    address = str(NETWORK[number + 1])
    port = int(os.environ["SLURM_VLLM_SUPERVISOR"].rpartition(":")[2])
    reader, writer = await asyncio.open_connection(
        str(NETWORK[1]), port, local_addr=(address, 0), limit=64 << 20
    )
    ours = os.urandom(32)
    writer.write(ours)
    theirs = (await reader.readexactly(64))[:32]
    secret = os.environ["SLURM_VLLM_SECRET"].encode()
    writer.write(hmac.digest(secret, b"agent" + ours + theirs, "sha256"))

    def send(message: Any) -> None:
        writer.write(json.dumps(message).encode() + b"\n")

    async def beat() -> None:
        while True:
            await asyncio.sleep(1)
            send({"Heartbeat": []})

    send({"protocol": version, "node": node})
    beating = asyncio.create_task(beat())
    while line := await reader.readline():
        order = json.loads(line)
        if number == 0 and "Tunnel" in order:
            await listen(order["Tunnel"][1])
        for message in answers(order, address):
            send(message)
    beating.cancel()


async def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    (nodes,) = (word.partition("=")[2] for word in sys.argv if word.startswith("--nodelist="))
    await asyncio.start_server(door, "0.0.0.0", DOOR_PORT, backlog=4096)
    version = protocol()
    await asyncio.gather(*(agent(node, at, version) for at, node in enumerate(nodes.split(","))))


if __name__ == "__main__":
    asyncio.run(main())
