"""Runs commands on request and prints how many seconds each took, from inside a cluster.

Each line of input is JSON: the command's words, and the variables to take out of its environment.
"""

import json
import os
import shutil
import sys
import time

QUIET = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 1)]


def main() -> None:
    for line in sys.stdin:
        words, removed = json.loads(line)
        environment = dict(os.environ)
        for name in removed:
            del environment[name]  # fails if a baseline would differ in nothing
        program = shutil.which(words[0]) or words[0]
        began = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(program, words, environment, file_actions=QUIET), 0)
        seconds = time.perf_counter() - began
        if status != 0:
            sys.exit(f"{words} ended with wait status {status}")
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
