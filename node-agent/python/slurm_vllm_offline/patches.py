"""Finds what a script has put into its vLLM, which would be missing from a worker's.

A *slot* is a name in one of vLLM's modules or classes, or in its registry of models. Its *origin*
is where the function or the class in it was defined. The script's own code in a slot is a patch. A
library's may be one, or may be what vLLM itself puts there; so a worker looks at its own slot.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import sysconfig
import types
from typing import Any, Iterator, Mapping

REGISTRY = "vllm.model_executor.models.registry"
# These run in the script's process alone.
AT_HOME = ("vllm.entrypoints", "vllm.renderers")
STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


def _origin(value: Any) -> str | None:
    """`module:name`. It asks no object for an attribute, which a lazy one would import."""
    kind = type(value)
    if kind in (staticmethod, classmethod, types.MethodType):
        return _origin(value.__func__)
    if kind in (property, functools.partial):
        return _origin(value.fget if kind is property else value.func)
    if kind is types.FunctionType:
        return f"{value.__globals__.get('__name__')}:{value.__code__.co_name}"
    if issubclass(kind, type):
        return f"{value.__module__}:{value.__name__}"
    if kind.__module__ == "unittest.mock" and "Mock" in kind.__name__:
        return f"__main__:{kind.__name__}"
    return _origin(kind) if callable(value) else None


@functools.lru_cache(maxsize=None)
def _owner_of(module: str) -> str:
    if module.partition(".")[0] in ("vllm", "builtins", __package__):
        return "vllm"
    if module in ("__main__", "__mp_main__"):
        return "script"
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not file or "site-packages" in file or "dist-packages" in file:
        return "library"
    return "python" if file.startswith(STANDARD_LIBRARY) else "script"


def _owner(origin: str | None) -> str | None:
    return origin and _owner_of(origin.partition(":")[0])


def _modules() -> list[str]:
    names = (name for name in list(sys.modules) if name.startswith("vllm."))
    return [name for name in names if not name.startswith(AT_HOME)]


def _namespaces(module: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with what its slots' names start with."""
    own = getattr(sys.modules.get(module), "__dict__", {})
    yield f"{module}:", own
    for name, value in list(own.items()):
        if issubclass(type(value), type) and value.__module__ == module:
            yield f"{module}:{name}.", vars(value)


def _models() -> Iterator[tuple[str, str | None]]:
    registry = getattr(sys.modules.get(REGISTRY), "ModelRegistry", None)
    for name, model in getattr(registry, "models", {}).items():
        module = getattr(model, "module_name", None)
        origin = f"{module}:{model.class_name}" if module else _origin(model.model_cls)
        yield f"{REGISTRY}:model {name}", origin


def _slots(modules: list[str]) -> Iterator[tuple[str, str | None]]:
    for module in modules:
        for start, namespace in _namespaces(module):
            for name, value in list(namespace.items()):
                yield start + name, _origin(value)
    yield from _models()


def _explain(slot: str) -> str:
    module, _, name = slot.partition(":")
    if name.startswith("model "):
        return f"the script has registered the {name}"
    return f"the script has patched {module}.{name}"


def survey() -> tuple[str | None, dict[str, str]]:
    """A sure patch, in words; and the slots that a worker has to compare with its own."""
    # vLLM computes these from the environment, unless they are assigned.
    for name in getattr(sys.modules.get("vllm.envs"), "__dict__", {}):
        if name in getattr(sys.modules["vllm.envs"], "environment_variables", ()):
            return _explain(f"vllm.envs:{name}"), {}
    doubtful = {}
    for slot, origin in _slots(_modules()):
        if _owner(origin) == "script":
            return _explain(slot), {}
        if origin and _owner(origin) == "library":
            doubtful[slot] = origin
    return None, doubtful


def missing_here(doubtful: dict[str, str]) -> str | None:
    """In a worker: the first of the script's slots that holds something else here, in words."""
    modules = sorted({slot.partition(":")[0] for slot in doubtful})
    importlib.import_module("vllm.plugins").load_general_plugins()
    for module in modules:
        importlib.import_module(module)
    own = dict(_slots(modules))
    for slot, origin in doubtful.items():
        # vLLM fills some slots only when it first needs them.
        if own.get(slot) != origin and (own.get(slot) or ":model " in slot):
            return _explain(slot)
    return None


class Watch:
    """Finds the patches that come later. It is asked before each call, so it compares copies."""

    def __init__(self) -> None:
        self._copies: dict[str, tuple[Mapping[str, Any], dict[str, Any]]] = {}
        self._modules: set[str] = set()
        self._loaded = 0
        self._add_new_modules(is_first=True)

    def _add_new_modules(self, is_first: bool) -> None:
        self._loaded = len(sys.modules)
        for module in set(_modules()) - self._modules:
            self._modules.add(module)
            for start, namespace in _namespaces(module):
                self._copies[start] = namespace, dict(namespace) if is_first else {}

    def new_patch(self) -> str | None:
        if len(sys.modules) != self._loaded:
            self._add_new_modules(is_first=False)
        for start, (namespace, copy) in self._copies.items():
            try:
                if namespace == copy:
                    continue
            except Exception:  # An array in a slot that has changed.
                pass
            for name, value in list(namespace.items()):
                old, new = _origin(copy.get(name)), _origin(value)
                is_replaced = _owner(new) == "library" and old is not None
                if value is not copy.get(name) and (_owner(new) == "script" or is_replaced):
                    return _explain(start + name)
            self._copies[start] = namespace, dict(namespace)
        return None
