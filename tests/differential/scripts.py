"""The parts of the generated scripts, all in POSIX shell.

A script starts a worker and a server, gets an answer, and holds until the test has sent its signal
and made `.go`. Files whose names start with a dot pace the run, and are not compared.
"""

from dataclasses import dataclass

SERVE = "vllm serve m >server.log 2>&1"
# `$server` is the process to wait for, and .pid names the one to kill.
STARTED = "server=$!; echo $server >.pid"
SHARE = "--gpu-memory-utilization 0.4"


@dataclass(frozen=True)
class Shape:
    start: str
    is_in_front: bool = False
    servers: tuple[tuple[str, int], ...] = (("m", 8000),)  # models and ports, as they start
    gpus: int = 1
    worker_pin: str = ""
    before_ending: str = ""


SHAPES = {
    "background": Shape(f"{SERVE} &\n{STARTED}"),
    "foreground": Shape(f"sh -c 'echo $$ >.pid; exec {SERVE}'", is_in_front=True),
    "exec": Shape(f"echo $$ >.pid\nexec {SERVE}", is_in_front=True),
    "setsid": Shape(f"setsid {SERVE} &\n{STARTED}"),
    "nohup": Shape(f"nohup {SERVE} &\n{STARTED}"),
    "pipeline": Shape(
        "vllm serve m 2>&1 | tee server.log >/dev/null &\nserver=$!; jobs -p %% >.pid"
    ),
    "subshell": Shape(f"(export HF_HUB_OFFLINE=1; exec {SERVE}) &\n{STARTED}"),
    "child script": Shape("bash ../serve.sh &\nserver=$!"),
    "Python driver": Shape("python3 ../driver.py >server.log 2>&1 &\nserver=$!"),
    "srun": Shape(f"srun -N1 -n1 {SERVE} &\n{STARTED}"),
    "two in turn": Shape(
        "vllm serve first >first.log 2>&1 &\n../client first 8000\n"
        f"kill $!; wait $!; echo $? >first-status.txt\n{SERVE} &\n{STARTED}",
        servers=(("first", 8000), ("m", 8000)),
    ),
    "two on one GPU": Shape(
        f"STANDIN_FAULT_FILE= vllm serve other --port 8001 {SHARE} >other.log 2>&1 &\n"
        f"other=$!\n../client other 8001\nvllm serve m {SHARE} >server.log 2>&1 &\n{STARTED}",
        servers=(("other", 8001), ("m", 8000)),
        before_ending="kill $other; wait $other",
    ),
    "pinned beside a trainer": Shape(
        f"CUDA_VISIBLE_DEVICES=1 {SERVE} &\n{STARTED}", gpus=2, worker_pin="0"
    ),
}

STOP = "kill $(cat .pid)"
# The gateway lets one request kill only two replicas, so a third takes another prompt.
CRASH = (
    "echo die-on-first-request >.faults; while ../ask m 8000 >/dev/null; do :; done; "
    "../ask m 8000 b >/dev/null || :"
)
POLL = "echo >.polling; until curl -sf localhost:8000/health; do sleep 0.2; done"


@dataclass(frozen=True)
class Ending:
    act: str  # on the server
    then: str = ""
    waits: bool = True  # for the server, between the two

    @property
    def crashes(self) -> bool:
        return self.act == CRASH

    @property
    def polls(self) -> bool:
        return self.then == POLL


ENDINGS = {
    "kill and wait": Ending(STOP),
    "kill and exit 0": Ending(STOP, "exit 0", waits=False),
    "exit 7": Ending(STOP, "exit 7"),
    "leave it running": Ending(":", waits=False),
    "kill itself": Ending(":", "kill -ALRM $$", waits=False),
    "set -e": Ending(STOP, "set -e\n../ask m 8000\necho >unreachable.txt"),
    "server dies": Ending(CRASH),
    "server dies, more work": Ending(CRASH, "sort m.txt >summary.txt; echo summary"),
    "server dies, exit 7": Ending(CRASH, "exit 7"),
    "server dies, polling": Ending(CRASH, POLL),
}
TRAPS = {"none": "", "log and go on": ":", "clean up and exit": f"{STOP}; wait $server; exit 3"}

# They lie in the folder above both twins'.
PROGRAMS = {
    "ask": """
        #!/bin/sh
        exec curl -sf localhost:$2/v1/completions -H 'Content-Type: application/json' \\
          -d '{"model": "'$1'", "prompt": "'${3:-a}'", "max_tokens": 4, "seed": 1}'
        """,
    "client": """
        #!/bin/sh
        until curl -sf localhost:$2/health; do sleep 0.1; done
        ../ask $1 $2 | grep -o '"text": *"[^"]*"' >$1.txt
        echo >.asked-$1
        until [ -e .seen-$1 ]; do sleep 0.1; done
        """,
    "worker.py": """
        import os, signal
        from pathlib import Path
        wanted = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGWINCH}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        Path("worker-gpus.txt").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        heard = []
        while not Path(".go").exists():
            if info := signal.sigtimedwait(wanted, 0.1):
                heard.append(signal.Signals(info.si_signo).name[3:])
                Path(f".heard-{heard[-1]}").touch()
        Path(".draft").write_text(" ".join(heard))
        os.rename(".draft", "worker-signals.txt")
        """,
    "serve.sh": f"""
        trap : TERM HUP USR1
        (echo $BASHPID >.pid; exec {SERVE})
        """,
    "driver.py": """
        import signal, subprocess, sys
        from pathlib import Path
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, lambda *_: None)
        server = subprocess.Popen(["vllm", "serve", "m"])
        Path(".pid").write_text(str(server.pid))
        status = server.wait()
        sys.exit(status if status >= 0 else 128 - status)
        """,
}
