"""Loads a model as vLLM does, and prints a checksum of its weights.

loader.py FOLDER IMPORT_SECONDS lazy|prefetch

After the imports it waits for standard input to close, which says that the folder is there.
"""

import json
import mmap
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def prefetch(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(16 << 20):
            pass


def main(folder: str, import_seconds: str, strategy: str) -> None:
    time.sleep(float(import_seconds))
    sys.stdin.read()
    shards = sorted(Path(folder).glob("*.safetensors"))
    checksum = 0
    with ThreadPoolExecutor(8) as pool:
        if strategy == "prefetch":
            pool.map(prefetch, shards)
        for shard in shards:
            with shard.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            data = 8 + int.from_bytes(mapped[:8], "little")
            for _, tensor in sorted(json.loads(mapped[8:data]).items()):
                start, end = tensor["data_offsets"]
                checksum = zlib.crc32(memoryview(mapped)[data + start : data + end], checksum)
    print(checksum)


if __name__ == "__main__":
    main(*sys.argv[1:])
