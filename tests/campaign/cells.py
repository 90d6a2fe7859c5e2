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
VLLM = ("rank", "engine")
RAY = ("ray", "raylet")
TARGETS = (*VLLM, *RAY, "keeper", "agent", "anchor", "srun", "supervisor", "node")
FAULTS = ("kill", "term", "freeze", "cut")
PHASES = ("joining", "loading", "serving", "stopping")
# Until the agents have joined there is no engine, so the backend makes no difference.
JOINING_LAYOUTS = ("dp", "replicas", "managed")


class Right(Enum):
    """What must follow a fault."""

    FAILS = "the job to fail"
    SERVES = "both nodes to go on making tokens"
    RESTARTS = "the replica to be restarted, and to make tokens again"
    SHRINKS = "the other replica to go on alone"
    STOPS = "the service to stop, with status 0"
    ABORTS = "the start to be given up, with status 143"
    SCRIPT_DIES = "the script to die of the signal, as it would alone"
    NODE_FAILS = "the job to end with its script's node, and the other node to be cleared"


@dataclass(frozen=True)
class Cell:
    layout: str
    target: str
    fault: str
    phase: str

    def hosts(self) -> tuple[str, ...]:
        """Where the fault can strike; nowhere, if there is no such process or connection."""
        if self.target in RAY and self.layout not in ON_RAY:
            return ()
        if self.fault == "cut" and self.target in ("keeper", "anchor", "ray"):
            return ()
        if self.phase == "joining" and self.layout not in JOINING_LAYOUTS:
            return ()
        if self.target in ("srun", "supervisor"):
            return (SCRIPT_NODE,)
        if self.phase == "joining":
            # With no agent on the other node, the loss of the script's is Slurm's concern alone.
            own = (SCRIPT_NODE,) * (self.fault != "cut")
            return {"node": (OTHER_NODE,), "agent": own, "anchor": own}.get(self.target, ())
        if self.fault == "cut":
            return {
                "rank": () if self.layout in ("mp", "ray", "replicas") else (SCRIPT_NODE,),
                "engine": () if self.layout == "replicas" else (OTHER_NODE,),
                "agent": (OTHER_NODE,),
            }.get(self.target, NODES)
        return (SCRIPT_NODE,) if self.target == "rank" and self.layout in ON_RAY else NODES

    @property
    def pauses(self) -> bool:
        """Whether all waits for the victim to be continued, as it would for a stopped vLLM."""
        # A script waits for its own server, but the wrapper wakes a managed one to end it.
        is_woken = self.layout == "managed" and self.phase == "stopping"
        return (self.fault, self.target) == ("freeze", "supervisor") and not is_woken

    def right(self, host: str) -> Right:
        what = (self.fault, self.target)
        if what == ("term", "node") and host == SCRIPT_NODE:
            has_ended = (self.layout, self.phase) == ("managed", "stopping")
            return Right.STOPS if has_ended else Right.SCRIPT_DIES
        if self.target == "node" and host == SCRIPT_NODE:
            return Right.NODE_FAILS
        if what == ("kill", "supervisor"):
            return Right.FAILS
        if self.phase == "stopping":
            return Right.FAILS if self._kills_before_its_turn(host) else Right.STOPS
        if what == ("term", "supervisor"):
            return Right.STOPS if self.phase == "serving" else Right.ABORTS
        if self._is_harmless(host):
            return Right.SERVES
        # One group needs every agent, and srun takes them all with it.
        if self.layout != "replicas" or self.target == "srun":
            return Right.FAILS
        # A replica is restarted if it has served, and if its node still has an agent.
        may_restart = self.phase == "serving" and self.target in (*VLLM, "keeper")
        return Right.RESTARTS if may_restart else Right.SHRINKS

    def _kills_before_its_turn(self, host: str) -> bool:
        """Heads are stopped first. Until they have gone, the other launches are still at work."""
        is_head = self.layout == "replicas" or (self.target, host) == ("rank", SCRIPT_NODE)
        return self.fault == "kill" and self.target in ("rank", "ray") and not is_head

    def _is_harmless(self, host: str) -> bool:
        if self.fault == "term":
            return self.target in ("keeper", "agent", "anchor")
        if self.fault == "kill":
            return False
        if (self.fault, self.target) == ("cut", "agent"):
            # It connects again from another port, but a replica's tunnels have only the one.
            return self.layout != "replicas"
        if self.target == "srun":
            # A node connects to it before it starts its task, and needs it for nothing more.
            return self.fault == "freeze" or self.phase != "joining"
        # Tokens need neither Ray's daemons nor a headless rank's parent, once these have started.
        is_headless = (self.target, host) == ("rank", OTHER_NODE) and self.layout != "replicas"
        return is_headless or self.pauses or self.target in (*RAY, "keeper", "anchor")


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
    delay: float  # from the phase's beginning to the fault
    pick: int  # among several processes that fit
    cancels: bool  # whether the job is ended by scancel, and not by its script

    @classmethod
    def of(cls, seed: int) -> "Case":
        draw, cell = random.Random(seed), CELLS[seed % len(CELLS)]
        host = draw.choice(cell.hosts())
        delay, pick, cancels = draw.random() ** 2, draw.randrange(12), draw.random() < 0.3
        return cls(seed, cell, host, delay, pick, cancels)

    @property
    def right(self) -> Right:
        return self.cell.right(self.host)

    def __str__(self) -> str:
        cell = self.cell
        return f"{cell.fault} {cell.target} on {self.host} while {cell.phase}, {cell.layout}"
