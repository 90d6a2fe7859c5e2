"""For tests only: lets one instance of vLLM's CPU build span nodes, as a GPU build can, and
saves the tests some of its start.

scripts/setup puts this file into the CPU build's environment, with a .pth file that imports it.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


def _schedule_on_fake_gpus(module: ModuleType) -> None:
    """The CPU platform names no Ray resource, so vLLM refuses Ray on it."""
    module.CpuPlatform.ray_device_key = "GPU"


def _share_memory_within_a_host(module: ModuleType) -> None:
    """Ranks that agree on this name use /dev/shm, wherever they are. The others use Gloo."""
    name_of = module._CPUSHMDistributed.make_group_name
    module._CPUSHMDistributed.make_group_name = staticmethod(
        lambda communicator: f"{os.uname().nodename}-{name_of(communicator)}"
    )


def _share_model_facts(module: ModuleType) -> None:
    """Each new cache folder costs a further import of vLLM, to look at the model's class."""
    if folder := os.environ.get("TEST_MODEL_FACTS"):
        module._LazyRegisteredModel._get_cache_dir = staticmethod(lambda: Path(folder))


_PATCHES = {
    "vllm.model_executor.models.registry": _share_model_facts,
    "vllm.platforms.cpu": _schedule_on_fake_gpus,
    "vllm.distributed.device_communicators.cpu_communicator": _share_memory_within_a_host,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _PATCHES[self.name](module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
