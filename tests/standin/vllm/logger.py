"""Lines in the format of vLLM's logger."""

import os
import time

from standin.process import write

from vllm.release import since

process_name = "APIServer"


def prefix():
    return f"({process_name} pid={os.getpid()}) " if since("0.10.1") else ""


def log(level, text, source="core.py"):
    stamp = time.strftime("%m-%d %H:%M:%S")
    for line in text.split("\n"):
        write(1, f"{prefix()}{level} {stamp} [{source}:1] {line}")


def info(text, source="core.py"):
    log("INFO", text, source)


def plain(text, fd=2):
    write(fd, prefix() + text)


class Failure(Exception):
    """An error whose text is the last line of the real one's traceback."""

    def traceback(self):
        frame = '  File "vllm/v1/engine/core.py", line 1, in run_engine_core'
        return f"Traceback (most recent call last):\n{frame}\n{self}"
