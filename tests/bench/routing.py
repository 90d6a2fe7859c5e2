"""Prefix-cache hits and evenness of load, beside round robin and vllm-router's cache-aware policy.

The mock replicas keep an LRU cache of prompt blocks, as vLLM does, and take longer for a miss and
for a fuller batch.
"""

import asyncio
import json
import random
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing
from functools import partial

import tiny_http
from local import private_network, server
from proxies import gateway, vllm_router
from report import Settings, in_turn, medians, table, verdict

PORT = 8000
REPLICAS = range(9000, 9008)
CLIENTS = 64
BLOCK_BYTES = 64
# One replica holds a part of each kind of work, and all of them together the whole.
CACHE_BLOCKS = 2048
DECODE_SECONDS = 0.04
# So many requests at once double the time to decode.
FULL_BATCH = 32
PREFILL_SECONDS_A_BLOCK = 0.0003

# The prompts that one client sends, each once the last has been answered.
Session = list[str]


def text(chance: random.Random, size: int) -> str:
    return chance.randbytes(size // 2).hex()


def conversations(chance: random.Random) -> Iterator[Session]:
    """A common system prompt of 1 kB, then 4 to 12 turns of 1 kB."""
    system = text(chance, 1000)
    for _ in range(320):
        turns = [text(chance, 1000) for _ in range(chance.randint(4, 12))]
        yield [system + "".join(turns[: turn + 1]) for turn in range(len(turns))]


def documents(chance: random.Random) -> Iterator[Session]:
    """Questions about 64 documents of 8 kB, the Nth asked about 1/N as often as the first."""
    library = [text(chance, 8000) for _ in range(64)]
    for document in chance.choices(library, [1 / n for n in range(1, 65)], k=2500):
        yield [document + text(chance, 200)]


def one_prompt(chance: random.Random) -> Iterator[Session]:
    """One prompt of 4 kB before every question."""
    examples = text(chance, 4000)
    for _ in range(2500):
        yield [examples + text(chance, 400)]


class Replica:
    def __init__(self) -> None:
        self.cache: OrderedDict[int, None] = OrderedDict()
        self.running = self.requests = self.blocks = self.hits = 0

    def misses(self, prompt: str) -> int:
        chain = [0]
        for end in range(BLOCK_BYTES, len(prompt) + 1, BLOCK_BYTES):
            chain.append(hash((chain[-1], prompt[end - BLOCK_BYTES : end])))
        del chain[0]
        hits = next((at for at, block in enumerate(chain) if block not in self.cache), len(chain))
        # A prompt's last blocks are the first to go.
        for block in reversed(chain):
            self.cache[block] = None
            self.cache.move_to_end(block)
        while len(self.cache) > CACHE_BLOCKS:
            self.cache.popitem(last=False)
        self.blocks += len(chain)
        self.hits += hits
        return len(chain) - hits

    async def answer(self, path: bytes, body: bytes) -> bytes:
        if path == b"/v1/completions/render":
            # vllm-router asks for a prompt's tokens, and without them routes by load alone.
            tokens = array("H", bytes.fromhex(json.loads(body)["prompt"]))
            return json.dumps([{"token_ids": tokens.tolist()}]).encode()
        if path == b"/v1/completions":
            prefill = self.misses(json.loads(body)["prompt"]) * PREFILL_SECONDS_A_BLOCK
            self.requests += 1
            self.running += 1
            await asyncio.sleep(prefill + DECODE_SECONDS * (1 + self.running / FULL_BATCH))
            self.running -= 1
        if path == b"/metrics":
            counts = {
                "num_requests_running": self.running,
                "num_requests_waiting": 0,
                "prompt_tokens_total": self.blocks,
                "request_success_total": self.requests - self.running,
            }
            return "".join(f"vllm:{name} {count}\n" for name, count in counts.items()).encode()
        return b"{}"


async def client(sessions: Iterator[Session]) -> None:
    streams = await asyncio.open_connection("127.0.0.1", PORT)
    with closing(streams[1]):
        for session in sessions:
            for prompt in session:
                body = json.dumps({"model": "m", "prompt": prompt}).encode()
                await tiny_http.post(streams, b"/v1/completions", body)


async def play(command: list[str], sessions: list[Session]) -> list[float]:
    """The share of blocks that hit, and the busiest replica's requests over the mean."""
    replicas = [Replica() for _ in REPLICAS]
    async with AsyncExitStack() as stack:
        for port, replica in zip(REPLICAS, replicas, strict=True):
            serve = partial(tiny_http.serve, replica.answer)
            stack.enter_context(closing(await asyncio.start_server(serve, "127.0.0.1", port)))
        # On a thread, since vllm-router listens only once the replicas have answered it.
        await asyncio.to_thread(stack.enter_context, server(command, PORT))
        queue = iter(sessions)
        await asyncio.gather(*(client(queue) for _ in range(CLIENTS)))
    requests = [replica.requests for replica in replicas]
    hits = sum(replica.hits for replica in replicas) / sum(replica.blocks for replica in replicas)
    return [hits, max(requests) * len(requests) / sum(requests)]


def measure(command: list[str], work: Callable[[random.Random], Iterator[Session]]) -> list[float]:
    with private_network():
        return asyncio.run(play(command, list(work(random.Random(1)))))


def cache_hits(settings: Settings) -> None:
    router = partial(vllm_router, PORT, REPLICAS, "--policy")
    # Its default lets one replica run 64 requests more than another, which is all that there are.
    tuned = ("--balance-abs-threshold", "8", "--balance-rel-threshold", "1.25")
    commands = {
        "gateway": gateway(PORT, REPLICAS),
        "round robin": router("round_robin"),
        "cache-aware, default": router("cache_aware"),
        "cache-aware, tuned": router("cache_aware", *tuned, "--cache-threshold", "0.5"),
    }
    works = {"Multi-turn": conversations, "64 documents": documents, "One prompt": one_prompt}
    rows = []
    for title, work in works.items():
        measures = {name: partial(measure, command, work) for name, command in commands.items()}
        results = [medians(each) for each in in_turn(settings.rounds or 3, measures).values()]
        (hits, busiest), *others = results
        # The order in which requests arrive moves the hits by some tenths of a point.
        is_met = hits >= max(each[0] for each in others) - 0.005 and busiest <= 1.15
        cells = (f"{hits:.1%}, {busiest:.2f}×" for hits, busiest in results)
        rows.append([title, *cells, verdict(is_met)])
    table(["Hits, and the busiest replica to the mean", *commands, "Target"], rows)
