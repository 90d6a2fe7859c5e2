"""Which ranks this node runs, worked out and checked as vLLM does."""

import os

from standin.controls import scaled

from standin import devices
from vllm import model
from vllm.logger import Failure
from vllm.release import since
from vllm.version import __version__

# Ranks that differ in one of these refuse to work together.
SHARED = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "enable_eplb",
    "all2all_backend",
    "nnodes",
    "max_model_len",
    "dtype",
    "seed",
)


def require(condition, text):
    if not condition:
        raise Failure(f"ValueError: {text}")


class Layout:
    def __init__(self, args, headless=False):
        self.args = args
        self.headless = headless
        self.dp = args["data_parallel_size"]
        sizes = [args[name] for name in SHARED[:3]]
        require(min(self.dp, *sizes) >= 1, "Parallel sizes must be greater than or equal to 1")
        self.world = sizes[0] * sizes[1] * sizes[2]
        self.ray_dp = args["data_parallel_backend"] == "ray"
        require(
            self.ray_dp or args["data_parallel_backend"] == "mp",
            "data_parallel_backend can only be ray or mp",
        )
        model.check_files(args)
        self.moe = model.check_shape(args)
        self.gpus = devices.visible()
        self.place_nodes()
        self.place_ranks()
        self.choose_executor()
        self.choose_devices()
        self.apply_dp_variables()
        self.lockstep = self.dp > 1 and (self.moe or not since("0.14"))
        self.rpc_address = (
            args["data_parallel_address"] or args["master_addr"],
            args["data_parallel_rpc_port"] or 29550,
        )

    def place_nodes(self):
        nnodes, node_rank = self.args["nnodes"], self.args["node_rank"]
        self.first_rank, self.local = 0, self.args["data_parallel_size_local"]
        self.span, self.part = 1, 0
        if nnodes == 1:
            return
        total = self.dp * self.world
        require(not self.ray_dp, f"`--nnodes {nnodes}` requires `--data-parallel-backend mp`")
        require(
            total % nnodes == 0,
            f"`--nnodes {nnodes}` must evenly divide the total world size ({total}).",
        )
        require(0 <= node_rank < nnodes, f"`--node-rank` must be between 0 and {nnodes - 1}")
        per_node = total // nnodes
        self.first_rank = node_rank * per_node // self.world
        self.span = max(self.world // per_node, 1)
        self.part = node_rank % self.span
        if self.local is None:
            self.local = max(per_node // self.world, 1)

    def place_ranks(self):
        """`own_balancer` is hybrid or external balancing: each node answers for its own ranks."""
        args = self.args
        start, rank = args["data_parallel_start_rank"], args["data_parallel_rank"]
        self.own_balancer = bool(args["data_parallel_hybrid_lb"])
        if rank is not None:
            require(
                self.moe or self.dp == 1 or not since("0.21"),
                "Non-MoE models do not support external data parallel mode.",
            )
            require(self.local in (None, 1), "an external rank requires a local size of 1")
            self.first_rank, self.local, self.own_balancer = rank, 1, True
        elif self.local is None:
            require(not self.own_balancer, "hybrid balancing requires --data-parallel-size-local")
            spans = self.ray_dp and since("0.11.1") and self.pack_strategy() == "span"
            self.local = 1 if spans else self.dp
        elif start is not None:
            self.first_rank = start
            if not self.headless and (since("0.28") or (start and since("0.10"))):
                self.own_balancer = self.local != self.dp
        require(
            0 <= self.local <= self.dp,
            f"data_parallel_size_local ({self.local}) must be <= data_parallel_size ({self.dp})",
        )
        if self.headless:
            require(not self.own_balancer, "hybrid or external balancing cannot be headless")
            require(self.local > 0, "data_parallel_size_local must be > 0 in headless mode")
        else:
            require(not self.part, "collective_rpc should not be called on follower node")
            if not self.own_balancer and self.args["nnodes"] == 1:
                self.first_rank = 0

    def choose_executor(self):
        backend = self.args["distributed_executor_backend"]
        require(
            backend in (None, "ray", "mp", "uni", "external_launcher"),
            f"Unrecognized distributed executor backend {backend}.",
        )
        crowded = self.args["nnodes"] == 1 and self.world > max(len(self.gpus), 1)
        if backend is None and crowded:
            require(
                not since("0.13"),
                f"World size ({self.world}) is larger than the number of available GPUs "
                f"({len(self.gpus)}) in this node.",
            )
            backend = "ray"
        self.ray_executor = backend == "ray"
        require(
            not self.ray_executor or self.args["nnodes"] == 1,
            "nnodes > 1 can only be set when distributed executor backend is mp, uni or "
            "external_launcher.",
        )
        if self.ray_executor or self.ray_dp:
            try:
                __import__("ray")
            except ImportError as error:
                raise Failure(
                    f"ValueError: Failed to import Ray: {error}. "
                    "Please install Ray with `pip install ray`."
                ) from None

    def choose_devices(self):
        both = {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"} <= os.environ.keys()
        if both and self.local > 1 and since("0.10.2") and not since("0.11.1"):
            # These narrow CUDA_VISIBLE_DEVICES for each rank, and then compare the two.
            require(devices.vendor() != "amd", "Inconsistent GPU visibility env vars")
        if self.args["device_ids"] and not self.ray_executor:
            ids = [int(each) for each in self.args["device_ids"].split(",")]
            require(max(ids) < len(self.gpus), f"--device-ids index {max(ids)} is out of range")
            self.gpus = [self.gpus[each] for each in ids]

    def apply_dp_variables(self):
        size = int(os.environ.get("VLLM_DP_SIZE", "1"))
        if self.dp == 1 and size > 1:
            require(
                self.moe or not since("0.14"),
                "Offline data parallel mode is not supported/useful for dense models.",
            )
            # The server then waits for ranks that nobody starts.
            self.dp = size

    @staticmethod
    def pack_strategy():
        return os.environ.get("VLLM_RAY_DP_PACK_STRATEGY", "strict")

    def job(self, dp_rank, **placement):
        """All that an engine process needs to know, as plain data."""
        args = self.args
        return {
            "model": args["model"],
            "shared": {"version": __version__, **{name: args[name] for name in SHARED}},
            "dp": self.dp,
            "dp_rank": dp_rank,
            "world": self.world,
            "span": self.span,
            "part": self.part,
            "master": [args["master_addr"], args["master_port"]],
            "headless": self.headless,
            "moe": self.moe,
            "lockstep": self.lockstep,
            "ray_executor": self.ray_executor,
            "weight_transfer": bool(args["weight_transfer_config"]),
            "memory_share": args["gpu_memory_utilization"],
            "device_timeout": scaled(args["distributed_timeout_seconds"] or 600),
            "cpu_timeout": scaled(args["cpu_distributed_timeout_seconds"] or 1800),
            **placement,
        }

    def local_jobs(self):
        share = self.world // self.span
        return [
            self.job(
                self.first_rank + index,
                gpus=self.gpus[index * share : (index + 1) * share],
                gpus_needed=share,
            )
            for index in range(self.local)
        ]
