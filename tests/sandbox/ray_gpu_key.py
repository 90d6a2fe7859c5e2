"""For tests only: makes vLLM's CPU build schedule its Ray workers on the sandbox's fake GPUs.

The CPU platform names no Ray resource, so vLLM refuses Ray on it. scripts/setup puts this file
into the CPU build's environment, with a .pth file that imports it.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.CpuPlatform.ray_device_key = "GPU"


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "vllm.platforms.cpu":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
