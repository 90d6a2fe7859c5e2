"""Measures each figure of docs/performance.md beside its baseline, and prints Markdown tables.

make bench                                  everything
scripts/python tests/bench/run.py PART...   some parts, on the files last built
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import backlog
import downloads
import front_end
import in_containers
import offline_work
import overhead
import proxies
import real_vllm
import routing
import scale
import several_jobs
import startup
from needs import cargo
from report import Settings

from harness.paths import ROOT


def crate_bench(package: str, name: str) -> Callable[[Settings], None]:
    def run(_: Settings) -> None:
        print(cargo("bench", "--package", package, "--bench", name))

    return run


def reactions(_: Settings) -> None:
    subprocess.run([sys.executable, ROOT / "tests/bench/reactions.py"], check=True)


PARTS: dict[str, Callable[[Settings], None]] = {
    "start": startup.time_to_first_token,
    "containers": in_containers.first_token,
    "agent": startup.idle_memory,
    "plugin": overhead.plugin,
    "alias": front_end.as_an_alias,
    "front-end": front_end.first_token,
    "hooks": overhead.hooks,
    "plan": scale.planning,
    "supervisor": scale.supervisor,
    "gateway": proxies.cost,
    "routing": routing.cache_hits,
    "burst": backlog.burst,
    "uneven": backlog.uneven,
    "sick": backlog.sick,
    "limits": crate_bench("slurm-vllm-gateway", "figures"),
    "offline": offline_work.uneven,
    "resume": offline_work.killed,
    "rows": offline_work.million,
    "prompt": offline_work.cost,
    "week": several_jobs.week,
    "hand-overs": several_jobs.hand_overs,
    "hub": downloads.bytes_fetched,
    "storage": crate_bench("slurm-vllm-warmup", "slowfs"),
    "reactions": reactions,
    "real": real_vllm.first_job,
    "real-containers": in_containers.real_first_token,
    "second-job": real_vllm.second_job,
}


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    cpus = f"{len(os.sched_getaffinity(0))} × {model[1] if model else platform.machine()}"
    return f"{cpus}, Linux {platform.release()}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, help="how often to repeat each measurement")
    parser.add_argument("--plot", type=Path, help="where `start` or `week` writes its SVG plot")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part is named {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    # The sandbox's users read the files that the parts write.
    os.umask(0o022)
    print(machine())
    failed = []
    for name in options.parts or PARTS:
        print(f"\n## {name} (load average {os.getloadavg()[0]:.1f})\n", flush=True)
        try:
            PARTS[name](Settings(options.rounds, options.plot))
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"these parts failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
