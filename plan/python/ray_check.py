"""Waits until a Ray cluster has NODES live nodes and GPUS GPUs: ray_check.py NODES GPUS."""

import os
import sys
import time

import ray

# Ray offers no event for a node that joins, so this asks, ever less often.
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 0.5
COMPLAIN_AFTER = 5.0


def main() -> None:
    nodes, gpus = int(sys.argv[1]), int(sys.argv[2])
    # The agent shows standard output to the user, so Ray's own lines must not go there.
    user = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False)
    complain_at = time.monotonic() + COMPLAIN_AFTER
    pause = FIRST_PAUSE
    while True:
        live = sum(1 for node in ray.nodes() if node["Alive"])
        free = int(ray.available_resources().get("GPU", 0))
        if live >= nodes and free >= gpus:
            return
        if time.monotonic() > complain_at:
            complain_at = float("inf")
            print(
                f"waiting for Ray: it has {free} of {gpus} GPUs free on {live} nodes."
                " If the script started this cluster on too few nodes, remove its `ray start`"
                " lines, and a cluster will be started on all of them.",
                file=user,
                flush=True,
            )
        time.sleep(pause)
        pause = min(pause * 2, LONGEST_PAUSE)


if __name__ == "__main__":
    main()
