"""Child processes, threads and output."""

import os
import signal
import sys
import threading
import time


def write(fd, line):
    """Writes a whole line at once. As with Python's logging, a closed pipe is not fatal."""
    try:
        os.write(fd, (line + "\n").encode(errors="backslashreplace"))
    except OSError:
        return


def set_title(title):
    """Overwrites the command line that `ps` and `pkill -f` see."""
    with open("/proc/self/stat") as stat:
        start, end = map(int, stat.read().rpartition(")")[2].split()[45:47])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(title.encode()[: end - start - 1].ljust(end - start, b"\0"))
    with open("/proc/self/comm", "w") as comm:
        comm.write(title[:15])


def fork(title, work, close=()):
    """Runs `work` in a child that has no tie to its parent's life, and returns its pid."""
    sys.stdout.flush()
    stops = {signal.SIGTERM, signal.SIGINT}
    # Until the child has its own handlers, the parent's must not run in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    status = 1
    try:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for inherited in close:
            inherited.close()
        set_title(title)
        status = work() or 0
    except Exception:  # noqa: BLE001 - the child must never return into its parent's code
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def kill_and_reap(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)


def in_thread(work, *args):
    threading.Thread(target=work, args=args, daemon=True).start()


def hang():
    while True:
        # Short waits: a signal that lands on another thread does not wake this one.
        time.sleep(0.2)
