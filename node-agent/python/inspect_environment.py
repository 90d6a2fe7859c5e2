"""Prints NAME=VALUE lines about this Python's vLLM, Ray and PyTorch, importing none of them.

The first argument is `cwd` if the server has the working directory on its path, as with
`python -m`. The others are flags and variables to look for in vLLM's source.
"""

import sys

# Before any other import, as the working directory may hold a file of any name.
HERE = [sys.path.pop(0)] if sys.path[:1] == [""] else []

import glob  # noqa: E402
import importlib.util  # noqa: E402
import os  # noqa: E402
import re  # noqa: E402

PACKAGES = ("vllm", "ray", "torch", "grpcio", "huggingface_hub")
# Where vLLM has defined its flags and variables.
ENGINE_FLAGS = "engine/arg_utils.py"
OTHER_SOURCES = ("entrypoints/cli/serve.py", "entrypoints/*/cli_args.py", "envs.py")
SEEDING = "utils/torch_utils.py"
BATCH_RUNNERS = ("entrypoints/launchers/run_batch.py", "entrypoints/openai/run_batch.py")


def read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def version(folder: str) -> str:
    line = re.search(r"^Version:(.*)", read(folder, "METADATA") or read(folder, "PKG-INFO"), re.M)
    return line[1].strip() if line else ""


def folder_of(package: str) -> str:
    """As an import would find it, which covers editable installs and PYTHONPATH."""
    try:
        spec = importlib.util.find_spec(package)
    except Exception:  # An installed import hook may raise anything.
        return ""
    folders = (spec and spec.submodule_search_locations) or [""]
    return next(iter(folders))


def source_of(vllm: str) -> str:
    """Empty if vLLM is not laid out as we know it."""
    source = read(vllm, ENGINE_FLAGS)
    for pattern in OTHER_SOURCES if source else ():
        for path in glob.glob(os.path.join(glob.escape(vllm), pattern)):
            text = read("", path)
            # The HTTP server's flags are made from the fields of a dataclass.
            fields = re.findall(r"^    (\w+): ", text, re.M) if "cli_args" in pattern else []
            source += text + "".join('"--{}"'.format(name.replace("_", "-")) for name in fields)
    seeding = re.search(r"^def set_random_seed\((.*?)\)", read(vllm, SEEDING), re.M | re.S)
    if source and seeding:
        source += "".join(f'"set_random_seed:{name}"' for name in re.findall(r"\w+", seeding[1]))
    return source


def has_known_batch(vllm: str) -> bool:
    """Whether `slurm_vllm_offline/batch_rows.py` finds the functions that it needs."""
    source = "".join(read(vllm, name) for name in BATCH_RUNNERS)
    names = set(re.findall(r"^async def (\w+)", source, re.M))
    ways = ({"read_file", "write_file"}, {"build_endpoint_registry", "run_one_request"})
    return "run_batch" in names and any(way <= names for way in ways)


def vendor(torch: str) -> str:
    kinds = re.findall(r"""^(hip|xpu|cuda)\b[^=\n]*= *['"]""", read(torch, "version.py"), re.M)
    return next((kind for kind in ("hip", "xpu", "cuda") if kind in kinds), "")


def main() -> None:
    found = {"python": sys.executable, "real_python": os.path.realpath(sys.executable)}
    if sys.argv[1] == "cwd" and HERE:
        sys.path.insert(0, os.getcwd())
    for folder in filter(None, sys.path):
        try:
            names = sorted(os.listdir(folder))
        except OSError:
            continue
        for name in names:
            package = name.split("-")[0].split(".")[0].lower()
            is_metadata = name.endswith((".dist-info", ".egg-info"))
            if is_metadata and package in PACKAGES and package not in found:
                found[package] = os.path.join(folder, name)
                found[package + "_version"] = version(found[package])
    vllm = folder_of("vllm")
    if vllm and os.path.isfile(os.path.join(vllm, "__init__.py")):
        found["vllm_package"] = vllm
        if has_known_batch(vllm):
            found["batch"] = "known"
        source = source_of(vllm)
        if source:
            found["marks"] = " ".join(mark for mark in sys.argv[2:] if f'"{mark}"' in source)
    torch = folder_of("torch")
    if torch:
        found["vendor"] = vendor(torch)
    ray = os.path.join(os.path.dirname(sys.executable), "ray")
    if os.path.isfile(ray):
        found["ray_program"] = ray
    for name, value in found.items():
        sys.stdout.buffer.write(os.fsencode(f"slurm-vllm {name}={value}\n"))


main()
