"""What can go wrong where, and what the right outcome is for each combination."""

import itertools
import random
from dataclasses import dataclass
from enum import Enum

SCRIPT_NODE, OTHER_NODE = NODES = ("n1", "n2")
LAYOUTS = {
    "dp": "--vllm-instances=2",
    "mp": "--vllm-tp=2 --vllm-backend=mp",
    "ray": "--vllm-tp=2 --vllm-backend=ray",
    "ray-dp": "--vllm-instances=2 --vllm-backend=ray",
    "replicas": "--vllm-instances=2 --vllm-layout=replicas",
    "managed": "--vllm-instances=2 --vllm-model=demo",
}
ON_RAY = ("ray", "ray-dp")
BEHIND_GATEWAY = ("replicas", "managed")
TARGETS = ("rank", "engine", "ray", "keeper", "agent", "srun", "supervisor", "node")
LOSE_A_NODE = ("agent", "supervisor", "node")
FAULTS = ("kill", "freeze", "cut")
PHASES = ("starting", "serving", "stopping")


class Right(Enum):
    """What must follow a fault."""

    FAILS = "the job to fail"
    SERVES = "both nodes to go on making tokens"
    RESTARTS = "the replica to be restarted, and to make tokens again"
    SHRINKS = "the other replica to go on alone"
    EITHER = "the job to fail, or the service to answer"
    ENDS = "the job, which was stopping, to end"
    PAUSES = "it to go on when continued and to end when cancelled, like a stopped vLLM"
    NODE_FAILS = "the job to end with its script's node, and the other node to be cleared"


@dataclass(frozen=True)
class Cell:
    layout: str
    target: str
    fault: str
    phase: str

    def hosts(self) -> tuple[str, ...]:
        """Where the fault can strike; nowhere, if there is no such process or connection."""
        if self.target == "ray" and self.layout not in ON_RAY:
            return ()
        if self.target in ("srun", "supervisor"):
            return (SCRIPT_NODE,)
        if self.fault == "cut":
            return {
                "keeper": (),
                "rank": () if self.layout in ("mp", "ray", "replicas") else (SCRIPT_NODE,),
                "engine": () if self.layout == "replicas" else (OTHER_NODE,),
                "agent": (OTHER_NODE,),
            }.get(self.target, NODES)
        return (SCRIPT_NODE,) if self.target == "rank" and self.layout in ON_RAY else NODES

    def right(self, host: str) -> Right:
        what = (self.fault, self.target)
        if self.target == "node" and host == SCRIPT_NODE:
            return Right.NODE_FAILS
        if what == ("freeze", "supervisor"):
            # A script waits for its own server, but the wrapper wakes a managed one to end it.
            is_woken = self.layout == "managed" and self.phase == "stopping"
            return Right.ENDS if is_woken else Right.PAUSES
        if self.phase == "stopping":
            return Right.ENDS
        if what in (("kill", "supervisor"), ("kill", "srun")):
            return Right.FAILS
        if what == ("freeze", "keeper"):
            return Right.SERVES
        if self.target == "srun":
            # Before the agents run, it is needed.
            return Right.SERVES if self.phase == "serving" else Right.EITHER
        if self.layout == "replicas":
            if self.phase == "starting":
                # A replica that never served is not restarted, and a start needs every agent.
                return Right.EITHER if self.target in LOSE_A_NODE else Right.SHRINKS
            return Right.SHRINKS if self.target in LOSE_A_NODE else Right.RESTARTS
        if self.fault == "kill" or self.target in LOSE_A_NODE or what == ("freeze", "engine"):
            return Right.FAILS
        if self.phase == "serving" and (
            what == ("cut", "engine") or (what, host) == (("freeze", "rank"), SCRIPT_NODE)
        ):
            return Right.FAILS
        # Tokens need neither Ray's daemons nor a headless rank's parent, once it has started.
        return Right.EITHER


CELLS = [
    cell
    for cell in itertools.starmap(Cell, itertools.product(LAYOUTS, TARGETS, FAULTS, PHASES))
    if cell.hosts()
]
# So that a short range of seeds is a fair sample.
random.Random(0).shuffle(CELLS)


@dataclass(frozen=True)
class Case:
    """All that a seed decides. Any len(CELLS) seeds in a row visit every cell."""

    seed: int
    cell: Cell
    host: str
    delay: float  # from the phase's beginning, or the target's, to the fault
    pick: int  # among several processes that fit
    cancels: bool  # whether the job is ended by scancel, and not by its script

    @classmethod
    def of(cls, seed: int) -> "Case":
        draw, cell = random.Random(seed), CELLS[seed % len(CELLS)]
        host = draw.choice(cell.hosts())
        delay, pick, cancels = draw.random() ** 2, draw.randrange(12), draw.random() < 0.3
        # Slurm's TERM ends Ray at once, which would leave nothing to strike.
        cancels &= cell.phase != "stopping" or cell.layout not in ON_RAY
        return cls(seed, cell, host, delay, pick, cancels)

    @property
    def right(self) -> Right:
        return self.cell.right(self.host)

    def __str__(self) -> str:
        cell = self.cell
        return f"{cell.fault} {cell.target} on {self.host} while {cell.phase}, {cell.layout}"
