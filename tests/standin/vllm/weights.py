"""One process's weights and adapters. A short mark stands for the contents of their files."""

import os
import time
import zlib

from vllm.logger import Failure
from vllm.model import is_path

SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
MARK_BYTES = 64
DISCARDED = "discarded"


def read_file(path):
    with open(path, "rb", buffering=0) as file:
        # Reading ahead would warm the page cache, which is slurm-vllm's work.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        size = os.fstat(file.fileno()).st_size
        start = 8 + int.from_bytes(file.read(8), "little")
        file.seek(max(start if start <= size else 0, size - MARK_BYTES))
        tail = file.read().strip()
    text = tail.decode("latin-1")
    return text if text.isascii() and text.isprintable() else f"{zlib.crc32(tail):08x}"


def read(name):
    """The mark of a folder's weight files. A name on the hub is its own mark."""
    if os.path.isfile(name):
        return read_file(name)
    if not is_path(name) and not os.path.isdir(name):
        return name
    paths = [os.path.join(name, each) for each in os.listdir(name) if each.endswith(SUFFIXES)]
    return joined(map(read_file, filter(os.path.isfile, sorted(paths))))


def joined(marks):
    return "+".join(dict.fromkeys(marks))


class Weights:
    """The public methods are those that the API server calls on every worker."""

    def __init__(self, job):
        self.job = job
        self.source = job["model"]
        self.mark = None
        self.adapters = {}
        self.updating = False
        self.transfer = None

    def reload_weights(self, weights_path=None, is_checkpoint_format=True):
        # As in vLLM, a new path is also that of later reloads, and adapters are read again.
        self.source = weights_path or self.source
        try:
            self.mark = read(self.source)
        except OSError as error:
            raise Failure(f"RuntimeError: Cannot find any model weights: {error}") from None
        self.adapters.clear()

    def add_lora(self, name, path):
        try:
            self.adapters[name] = read(path)
        except OSError:
            raise Failure(f"Loading lora {name} failed: No adapter found for {path}") from None

    def adapter(self, name, path):
        if name not in self.adapters:
            self.add_lora(name, path)
        return self.adapters[name]

    def sleep(self, level):
        if level == 2:
            self.mark = DISCARDED

    def require_transfer(self):
        if not self.job["weight_transfer"]:
            raise Failure(
                "Weight transfer not configured. "
                "Please set weight_transfer_config to enable weight transfer."
            )

    def init_weight_transfer_engine(self, init_info):
        self.require_transfer()
        if not {"rank_offset", "world_size"} <= init_info.keys():
            raise Failure("Invalid init_info: rank_offset and world_size are required")
        size, world = init_info["world_size"], self.job["world"]
        first = init_info["rank_offset"] + self.job["dp_rank"] * world
        ranks = list(range(first, first + world))
        if ranks[-1] >= size:
            raise Failure(f"NCCL error: invalid argument: rank {ranks[-1]} of {size}")
        if (folder := init_info.get("meet_in")) and not self.job["part"]:
            self.meet(folder, ranks, size)
        self.transfer = {"ranks": ranks, "world_size": size}

    def meet(self, folder, ranks, size):
        """Like NCCL, returns only once every rank but the trainer's has come."""
        for rank in ranks:
            try:
                os.mkdir(os.path.join(folder, str(rank)))
            except FileExistsError:
                raise Failure(f"NCCL error: invalid usage: rank {rank} joined twice") from None
        deadline = time.monotonic() + self.job["device_timeout"]
        while len(os.listdir(folder)) < size - 1:
            if time.monotonic() > deadline:
                raise Failure("DistStoreError: Timed out waiting for clients.")
            time.sleep(0.02)

    def start_weight_update(self):
        self.require_transfer()
        if self.updating:
            raise Failure("start_weight_update called while a weight update is already active.")
        self.updating = True

    def update_weights(self, update_info):
        self.require_transfer()
        if not self.updating:
            raise Failure("start_weight_update must be called before update_weights.")
        if not self.transfer:
            self.updating = False
            raise Failure(
                "NCCL weight transfer not initialized. Call init_transfer_engine() first."
            )
        if isinstance(update_info, list):
            update_info = update_info[self.job["dp_rank"] * self.job["world"]]
        self.mark = update_info.get("mark", "transferred")

    def finish_weight_update(self):
        self.require_transfer()
        if not self.updating:
            raise Failure("finish_weight_update called without a matching start_weight_update.")
        self.updating = False
        self.adapters.clear()

    def call(self, method, args, kwargs):
        """Returns the error's text, if there is one."""
        try:
            getattr(self, method)(*args, **kwargs)
        except (Failure, AttributeError, TypeError, IndexError) as error:
            return str(error)
        return None
