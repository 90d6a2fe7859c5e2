"""Real vLLM (the third-party CPU build) on two nodes, beside scripts by hand that never sleep."""

import fcntl
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from clusters import cluster_of
from report import Settings, in_turn, table, verdict
from startup import bare_srun, seconds_to_first_token, whole_nodes

from harness import Cluster, Nodes, Spec
from harness.engines import CHAT_MODEL, REAL_VLLM, SMALL_FLAGS, TP2_MODEL, real_vllm_environment
from harness.paths import CACHE, ROOT

PATIENCE = 900
NODES = whole_nodes(2, 1)
DP = ["--tp=1", "--instances=2"]
RAY = ["--tp=2", "--backend=ray"]
# Ray starts on both nodes at once, and vLLM on the line that says that the second has joined.
RAY_BY_HAND = """
export RAY_ADDRESS={head}:6379 PYTHONUNBUFFERED=1 GLOO_SOCKET_IFNAME=eth0
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$SRANDOM$SRANDOM
exec 3< <(srun --ntasks-per-node=1 ./ray.sh 2>&1)
[ "$(grep --count --max-count=2 'Ray runtime started' <&3)" = 2 ] || exit
cat <&3 &
VLLM_HOST_IP={head} {serve} --tensor-parallel-size 2 --distributed-executor-backend ray
"""
RAY_NODE = """
#!/bin/bash
read -r VLLM_HOST_IP _ < <(hostname -I)
export VLLM_HOST_IP
role=(--address="$RAY_ADDRESS")
[ "$SLURM_NODEID" != 0 ] || role=(--head --port=6379 --include-dashboard=false)
exec ray start --block --disable-usage-stats --node-ip-address="$VLLM_HOST_IP" \
  --num-cpus=2 --num-gpus=1 --object-store-memory=1000000000 "${role[@]}"
"""


def serve(model: str) -> str:
    return f"vllm serve {model} --port 8000 {SMALL_FLAGS}"


@contextmanager
def real_cluster(venv: Callable[[], Path]) -> Iterator[Cluster]:
    subprocess.run([ROOT / "scripts/setup", "real"], check=True)
    spec = Spec([Nodes(2, gpus=1, cpus=2)], ["SlurmdTimeout=300"])
    # The lock of the real-vLLM tests, as each start takes two cores and 6 GB.
    with open(CACHE / "real.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with cluster_of(spec, venv()) as cluster:
            cluster.env.update(real_vllm_environment())
            # Or the first to run would pay for reading the libraries from disk.
            cluster.run(
                REAL_VLLM / "bin/python", "-c", "import ray, vllm.v1.engine.core", timeout=600
            )
            yield cluster


def with_options(cluster: Cluster, model: str, options: Sequence[str]) -> float:
    ours = [option.replace("--", "--vllm-") for option in options]
    return seconds_to_first_token(cluster, serve(model), [*NODES, *ours], model, PATIENCE)


def dp_by_hand(cluster: Cluster) -> float:
    script = bare_srun(cluster, 1, DP, serve(CHAT_MODEL))
    return seconds_to_first_token(cluster, script, NODES, CHAT_MODEL, PATIENCE)


def ray_by_hand(cluster: Cluster) -> float:
    cluster.write("ray.sh", RAY_NODE)
    script = RAY_BY_HAND.format(head=cluster.address("n1"), serve=serve(TP2_MODEL))
    return seconds_to_first_token(cluster, script, NODES, TP2_MODEL, PATIENCE)


def as_new_user(cluster: Cluster, measure: Callable[[], float]) -> float:
    """vLLM keeps caches at home, and torch in /tmp, which would favour whichever ran second."""
    for pattern in ("home/alice/.cache", "hosts/*/tmp/torchinductor_*"):
        for cache in cluster.sandbox.folder.glob(pattern):
            shutil.rmtree(cache)
    return measure()


def row(title: str, samples: dict[str, list[float]], target: float) -> list[str]:
    ours, by_hand = map(statistics.median, samples.values())
    met = f"at most {target:.1f}×: {verdict(ours <= target * by_hand)}"
    return [title, f"{ours:.1f} s", f"{by_hand:.1f} s", f"{ours / by_hand:.2f}×", met]


HEADINGS = ["Shape", "slurm-vllm", "By hand", "Ratio", "Target"]


def first_job(settings: Settings) -> None:
    with real_cluster(lambda: REAL_VLLM) as cluster:

        def compare(
            title: str, model: str, options: list[str], by_hand: Callable[[Cluster], float]
        ) -> list[str]:
            measures = {
                "ours": partial(
                    as_new_user, cluster, partial(with_options, cluster, model, options)
                ),
                "by hand": partial(as_new_user, cluster, partial(by_hand, cluster)),
            }
            return row(title, in_turn(settings.rounds or 1, measures), 1)

        shapes = [
            ("DP 2", CHAT_MODEL, DP, dp_by_hand),
            ("TP 2 over Ray", TP2_MODEL, RAY, ray_by_hand),
        ]
        table(HEADINGS, (compare(*shape) for shape in shapes))


def without_bytecode(copy: Path) -> Path:
    """Root's copy of the environment, so that jobs cannot write to it. Its files are hard links."""
    shutil.rmtree(copy, ignore_errors=True)
    subprocess.run(["cp", "--archive", "--link", REAL_VLLM, copy], check=True)
    for folder in list(copy.rglob("__pycache__")):
        shutil.rmtree(folder)
    text = (copy / "bin/vllm").read_text().replace(str(REAL_VLLM), str(copy))
    (copy / "bin/vllm").unlink()
    (copy / "bin/vllm").write_text(text)
    (copy / "bin/vllm").chmod(0o755)
    return copy


def second_job(settings: Settings) -> None:
    copy = CACHE / "no-bytecode"
    try:
        with real_cluster(partial(without_bytecode, copy)) as cluster:
            ours = partial(with_options, cluster, CHAT_MODEL, DP)
            # It also fills vLLM's own caches, which the script by hand then finds too.
            print(f"The first job: {ours():.1f} s\n", flush=True)
            measures = {"ours": ours, "by hand": partial(dp_by_hand, cluster)}
            table(HEADINGS, [row("DP 2, second job", in_turn(settings.rounds or 1, measures), 0.8)])
    finally:
        shutil.rmtree(copy, ignore_errors=True)
