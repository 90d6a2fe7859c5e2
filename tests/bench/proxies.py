"""What a request costs in the gateway, beside nginx, HAProxy and vllm-router."""

import statistics
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import needs
from local import cpu_seconds, on_cpu, private_network, server
from report import Settings, in_turn, medians, table, verdict

REPLICAS = range(9000, 9004)
# The last two only move bytes: see gateway/benches/rig/floors.rs.
NAMES = ("gateway", "nginx", "HAProxy", "vllm-router", "TCP relay", "bare hyper")
PORTS = {name: 8000 + number for number, name in enumerate(NAMES)}
# The rig's kind of request: a title, connections, requests on each, and the kind for latency.
LOADS = {
    "short": ("2 kB prompt", 64, 250, "short"),
    "long": ("32 kB prompt", 64, 50, "long"),
    "stream": ("2 kB prompt, 64 events", 128, 2, "first-event"),
}
LATENCY_REQUESTS = 1000

# One worker, kept-alive connections on both sides, no log, and bodies in memory. Buffering lets
# nginx send a short answer in one write; it has to be off for streams.
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; tcp_nodelay on; keepalive_requests 100000000;
  client_body_buffer_size 64k; client_header_buffer_size 4k;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream replicas {{ least_conn; {servers} keepalive 512; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering {buffering};
    }}
  }}
}}
"""
HAPROXY = """
global
  nbthread 1
  maxconn 400
  tune.bufsize 65536
defaults
  mode http
  timeout connect 5s
  timeout client 1h
  timeout server 1h
  http-reuse always
  option http-no-delay
listen replicas
  bind 127.0.0.1:{port}
  balance leastconn
{servers}
"""


def gateway(port: int, replicas: Sequence[int], program: str = "gateway") -> list[str]:
    return [needs.rig(), program, str(port), *map(str, replicas)]


def nginx(port: int, folder: Path, buffering: bool) -> list[str]:
    servers = " ".join(f"server 127.0.0.1:{replica};" for replica in REPLICAS)
    file = folder / f"nginx-{buffering}.conf"
    switch = "on" if buffering else "off"
    file.write_text(NGINX.format(folder=folder, port=port, servers=servers, buffering=switch))
    return [*needs.debian("nginx", "usr/sbin/nginx"), "-e", "stderr", "-c", str(file)]


def haproxy(port: int, folder: Path) -> list[str]:
    servers = "\n".join(f"  server r{replica} 127.0.0.1:{replica}" for replica in REPLICAS)
    file = folder / "haproxy.cfg"
    file.write_text(HAPROXY.format(port=port, servers=servers))
    return [*needs.debian("haproxy", "usr/sbin/haproxy"), "-db", "-f", str(file)]


def vllm_router(port: int, replicas: Sequence[int], *options: str) -> list[str]:
    return [
        *(needs.vllm_router(), "--port", str(port), "--log-level", "error"),
        *("--prometheus-host", "127.0.0.1", "--worker-startup-check-interval", "1"),
        *("--disable-retries", "--disable-circuit-breaker", *options, "--worker-urls"),
        *(f"http://127.0.0.1:{replica}" for replica in replicas),
    ]


def requests_per_cpu_second(kind: str, port: int, pid: int) -> float:
    _, connections, requests, _ = LOADS[kind]
    before = cpu_seconds(pid)
    subprocess.run(on_cpu(0, [needs.rig(), "load", kind, connections, requests, port]), check=True)
    return connections * requests / (cpu_seconds(pid) - before)


def added_microseconds(kind: str, proxies: Iterable[str]) -> list[float]:
    ports = [REPLICAS[0], *(PORTS[name] for name in proxies)]
    command = on_cpu(0, [needs.rig(), "latency", kind, LATENCY_REQUESTS, *ports])
    direct, *through = map(float, subprocess.check_output(command).split())
    return [each - direct for each in through]


def measure(kind: str, rounds: int, folder: Path) -> tuple[list[float], list[float]]:
    """The rate and the added latency of each proxy. They share a CPU; the mocks have another."""
    commands = {
        "gateway": gateway(PORTS["gateway"], REPLICAS),
        "nginx": nginx(PORTS["nginx"], folder, buffering=kind != "stream"),
        "HAProxy": haproxy(PORTS["HAProxy"], folder),
        "vllm-router": vllm_router(PORTS["vllm-router"], REPLICAS, "--policy", "round_robin"),
        "TCP relay": gateway(PORTS["TCP relay"], REPLICAS, "relay"),
    }
    if kind != "stream":
        commands["bare hyper"] = gateway(PORTS["bare hyper"], REPLICAS, "hyper")
    with private_network(), ExitStack() as stack:
        stack.enter_context(server(on_cpu(0, [needs.rig(), "replicas", *REPLICAS]), REPLICAS[-1]))
        loads = {}
        for name, command in commands.items():
            pid = stack.enter_context(server(on_cpu(-1, command), PORTS[name]))
            loads[name] = partial(requests_per_cpu_second, kind, PORTS[name], pid)
        in_turn(1, loads)  # opens the connections to the replicas
        rates = [statistics.median(each) for each in in_turn(rounds, loads).values()]
        return rates, medians(added_microseconds(LOADS[kind][3], commands) for _ in range(rounds))


def cost(settings: Settings) -> None:
    rate_rows: list[list[str]] = []
    latency_rows: list[list[str]] = []
    with tempfile.TemporaryDirectory() as folder:
        for kind, (title, *_) in LOADS.items():
            rates, delays = measure(kind, settings.rounds or 15, Path(folder))
            for rows, values, speeds in (
                (rate_rows, rates, rates),
                (latency_rows, delays, [1 / delay for delay in delays]),
            ):
                plain, router = speeds[0] / max(speeds[1:3]), speeds[0] / speeds[3]
                ratios = (
                    f"{plain:.2f}× {verdict(plain >= 0.9)}",
                    f"{router:.2f}× {verdict(router >= 2)}",
                )
                cells = [f"{value:,.0f}" for value in values] + [""] * (len(NAMES) - len(values))
                rows.append([title, *cells, *ratios])
    targets = ["To the better of nginx and HAProxy (0.9×)", "To vllm-router (2×)"]
    table(["Requests a CPU-second", *PORTS, *targets], rate_rows)
    table(["Added µs to the first byte", *PORTS, *targets], latency_rows)
