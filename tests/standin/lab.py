"""Runs the stand-ins for their own tests. Node N is the loopback address 127.X.Y.N."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

PATIENCE = 30
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def install_once(root):
    @functools.cache
    def release(version):
        installer = Path(__file__).with_name("install.py")
        subprocess.run(
            [sys.executable, installer, root / version, "--version", version], check=True
        )
        return root / version

    return release


class Program:
    def __init__(self, command, env, log):
        self.log, self.env, self.port = log, env, None
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=env, stdout=output, stderr=output, start_new_session=True
            )

    def wait_for(self, text):
        until(lambda: self.process.poll() is not None or text in self.log.read_text())
        output = self.log.read_text()
        assert text in output, output
        return output

    def ready(self):
        return self.wait_for("Application startup complete.")

    def status(self):
        return self.process.wait(PATIENCE)

    def fails(self, text, status=1):
        self.wait_for(text)
        assert self.status() == status, self.log.read_text()

    def record(self):
        name = f"{self.env['STANDIN_HOSTNAME']}-{self.process.pid}.json"
        return json.loads(Path(self.env["STANDIN_RECORD"], name).read_text())

    def request(self, path, body=None, headers=None, timeout=PATIENCE):
        request = urllib.request.Request(
            f"http://{self.env['VLLM_HOST_IP']}:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json", **(headers or {})},
        )
        with DIRECT.open(request, timeout=timeout) as response:
            return response.read().decode()

    def complete(self, rank=0, timeout=PATIENCE):
        """Where a completion came from."""
        self.ready()
        body, headers = {"prompt": "hi", "max_tokens": 2}, {"X-data-parallel-rank": str(rank)}
        return json.loads(self.request("/v1/completions", body, headers, timeout))["standin"]


class Lab:
    def __init__(self, releases, folder):
        self.releases, self.folder = releases, folder
        self.version = "0.32.0"
        self.short_dir = Path(tempfile.mkdtemp(dir="/tmp"))
        self.name = self.short_dir.name
        self.env = {"HOME": str(folder), "STANDIN_RECORD": str(folder)}
        self.env["RAY_TMPDIR"] = str(self.short_dir)
        self.programs = []
        self.ports = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_all()
        shutil.rmtree(self.short_dir)

    def stop_all(self):
        for program in self.programs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.process.pid, signal.SIGKILL)
            program.process.wait()
        self.programs.clear()
        self.ports.clear()

    def ip(self, node):
        return f"127.{os.getpid() // 250 % 250 + 1}.{os.getpid() % 250}.{node}"

    def port(self, name):
        """A free port from below the range that the kernel hands out, the same for one name."""
        for port in range(max(self.ports.values(), default=21000) + 1, 30000):
            if name in self.ports:
                break
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind((self.ip(1), port))
                self.ports[name] = port
        return self.ports[name]

    def start(self, command, node=1, **env):
        place = {"STANDIN_HOSTNAME": f"n{node}", "VLLM_HOST_IP": self.ip(node)}
        program = self.releases(self.version) / "bin" / command[0]
        log = self.folder / f"{len(self.programs)}.log"
        self.programs.append(Program([program, *command[1:]], place | self.env | env, log))
        return self.programs[-1]

    def serve(self, flags, node=1, command=("vllm", "serve", "M"), **env):
        port = self.port(len(self.programs))
        endpoint = ["--host", self.ip(node), "--port", str(port)]
        server = self.start([*command, *endpoint, *flags.split()], node, **env)
        server.port = port
        return server

    def python(self, code):
        program = self.start(["python3", "-c", code])
        assert program.status() == 0, program.log.read_text()
        return program.log.read_text().strip()

    def ray(self, flags, node=1, **env):
        command = ["ray", "start", "--node-ip-address", self.ip(node), *flags.split()]
        return self.start(command, node, **env)

    def ray_cluster(self, gpus):
        address = self.env["RAY_ADDRESS"] = f"{self.ip(1)}:{self.port('gcs')}"
        nodes = []
        for node, count in enumerate(gpus, 1):
            role = f"--head --port {self.port('gcs')}" if node == 1 else f"--address {address}"
            nodes.append(self.ray(f"{role} --block --num-cpus 4 --num-gpus {count}", node))
            nodes[-1].wait_for("Ray runtime started.")
        return nodes
