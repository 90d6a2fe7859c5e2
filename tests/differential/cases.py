"""What a seed means: one value of each dimension, and whom its signal reaches alone."""

import random
from dataclasses import dataclass, replace

from .scripts import ENDINGS, SHAPES, TRAPS, Ending, Shape
from .sites import SITES, TRACKERS


@dataclass(frozen=True)
class Options:
    words: str
    instances: int = 1
    gpus: int = 1  # of one instance


# Without restarts, replicas die as one server does.
REPLICAS = "--vllm-layout=replicas --vllm-restarts=0"
OPTIONS = {
    "one GPU": Options("--vllm-tp=1"),
    "TP 2": Options("--vllm-tp=2", gpus=2),
    "DP 2": Options("--vllm-instances=2 --vllm-layout=dp", 2),
    "2 replicas": Options(f"--vllm-instances=2 {REPLICAS}", 2),
    "DP on two nodes": Options("--vllm-tp=2 --vllm-instances=3 --vllm-layout=dp", 3, 2),
    "replicas on two nodes": Options(f"--vllm-tp=2 --vllm-instances=3 {REPLICAS}", 3, 2),
    "Ray on two nodes": Options("--vllm-tp=4 --vllm-pp=2 --vllm-backend=ray", gpus=8),
}
BY_SIGNAL = "by the signal"
DIMENSIONS = {
    "shape": tuple(SHAPES),
    "shell": ("bash", "dash"),
    "options": tuple(OPTIONS),
    "sender": ("none", "scancel", "--batch", "--full", "steps only"),
    "signal": ("none", "TERM", "INT", "HUP", "USR1"),
    "traps": tuple(TRAPS),
    "ending": (*ENDINGS, BY_SIGNAL),
    "site": tuple(SITES),
    "tracker": TRACKERS,
}
SEEDS_A_SANDBOX = 10


@dataclass(frozen=True)
class Case:
    seed: int
    shape: str
    shell: str
    options: str
    sender: str
    signal: str
    traps: str
    ending: str
    site: str
    tracker: str

    @staticmethod
    def of(seed: int) -> "Case":
        draw = random.Random(seed)
        turn, tracker = divmod(seed // SEEDS_A_SANDBOX, len(TRACKERS))
        fixed = {"site": DIMENSIONS["site"][turn % len(SITES)], "tracker": TRACKERS[tracker]}
        # Drawn once, or those with few sound combinations would be rare.
        fixed |= {name: draw.choice(DIMENSIONS[name]) for name in ("shape", "sender")}
        while True:
            drawn = {name: draw.choice(values) for name, values in DIMENSIONS.items()}
            case = Case(seed, **drawn | fixed)
            if case.ends_by_signal and draw.random() < 0.1:
                case = replace(case, ending=BY_SIGNAL)
            if case.is_sound:
                return case

    def __str__(self) -> str:
        return "; ".join(f"{name} {getattr(self, name)}" for name in DIMENSIONS)

    @property
    def form(self) -> Shape:
        return SHAPES[self.shape]

    @property
    def end(self) -> Ending:
        # Ours outlives a USR1 that ends the control, and must then be stopped.
        return ENDINGS["kill and wait" if self.ending == BY_SIGNAL else self.ending]

    # These say only what to wait for. The control's run says what is right.

    @property
    def reaches_script(self) -> bool:
        return self.sender in ("scancel", "--batch", "--full")

    @property
    def reaches_children(self) -> bool:
        return self.sender in ("scancel", "--full")

    @property
    def kills_server(self) -> bool:
        if self.shape == "exec":
            return self.reaches_script
        if self.shape == "setsid":
            return (self.sender, self.tracker) == ("scancel", "linuxproc")
        if self.shape == "srun" and self.sender == "steps only":
            return True
        return self.reaches_children and (self.shape, self.signal) != ("nohup", "HUP")

    @property
    def ends_by_signal(self) -> bool:
        return self.reaches_script and self.traps != "log and go on"

    @property
    def notes_status(self) -> bool:
        """Not where `$!` is srun or tee, and races with the server to die of the same signal."""
        return not (self.shape in ("srun", "pipeline") and self.reaches_children)

    @property
    def is_sound(self) -> bool:
        """Whether the combination means something, and always ends the same way alone."""
        is_in_front = self.form.is_in_front
        left_out = (
            (self.sender == "none") != (self.signal == "none"),
            self.sender == "scancel" and self.signal != "TERM",
            self.ends_by_signal != (self.ending == BY_SIGNAL),
            # A dead server cannot die again.
            self.kills_server and self.end.crashes,
            # The control's 129 or 138 would end it early, which tests nothing new.
            self.kills_server and self.ending == "set -e",
            # Nothing of the script is left after exec.
            self.shape == "exec" and (self.traps != "none" or bool(self.end.then)),
            # A script does nothing, and runs no trap, until its foreground server ends.
            is_in_front and (not self.end.waits or self.traps == "clean up and exit"),
            # There a shell's answer to INT depends on how its child ends.
            self.shape == "foreground" and (self.signal, self.traps) == ("INT", "none"),
            # srun takes a single INT as a request for its status.
            (self.shape, self.sender, self.signal) == ("srun", "--full", "INT"),
            # It would ignore the TERM that ends it, and take 30 s more.
            self.end.polls and self.signal == "TERM" and self.traps != "none",
            self.end.polls and self.sender == "scancel",
            # No GPUs are added where the nodes cannot be seen.
            self.site == "PrivateData" and self.options != "one GPU",
            # An instance of two whole nodes leaves the trainer no GPU.
            (self.shape, self.options) == ("pinned beside a trainer", "Ray on two nodes"),
        )
        return not any(left_out)
