"""What a request costs in the gateway, beside vllm-router."""

import statistics
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import needs
from local import cpu_seconds, on_cpu, private_network, server
from report import Settings, in_turn, medians, table, verdict

REPLICAS = range(9000, 9004)
PORTS = {"gateway": 8000, "vllm-router": 8001}
# The rig's kind of request: a title, connections, requests on each, and the kind for latency.
LOADS = {
    "short": ("2 kB prompt", 64, 250, "short"),
    "long": ("32 kB prompt", 64, 50, "long"),
    "stream": ("2 kB prompt, 64 events", 128, 2, "first-event"),
}
LATENCY_REQUESTS = 1000


def gateway(port: int, replicas: Sequence[int]) -> list[str]:
    return [needs.rig(), "gateway", str(port), *map(str, replicas)]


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


def measure(kind: str, rounds: int) -> tuple[list[float], list[float]]:
    """The rate and the added latency of each proxy. They share a CPU; the mocks have another."""
    commands = {
        "gateway": gateway(PORTS["gateway"], REPLICAS),
        "vllm-router": vllm_router(PORTS["vllm-router"], REPLICAS, "--policy", "round_robin"),
    }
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
    for kind, (title, *_) in LOADS.items():
        rates, delays = measure(kind, settings.rounds or 15)
        for rows, values, lead in (
            (rate_rows, rates, rates[0] / rates[1]),
            (latency_rows, delays, delays[1] / delays[0]),
        ):
            cells = (f"{value:,.0f}" for value in values)
            rows.append([title, *cells, f"{lead:.2f}× {verdict(lead > 1)}"])
    table(["Requests a CPU-second", *PORTS, "Lead (target: over 1×)"], rate_rows)
    table(["Added µs to the first byte", *PORTS, "Lead (target: over 1×)"], latency_rows)
