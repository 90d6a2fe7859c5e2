"""On PYTHONPATH, this makes a Python process fill all the memory it can when it gets SIGRTMAX."""

import signal


def _fill_memory(*_: object) -> None:
    held = []
    while True:
        held.append(b"x" * (16 << 20))


signal.signal(signal.SIGRTMAX, _fill_memory)
