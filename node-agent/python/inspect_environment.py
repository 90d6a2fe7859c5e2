"""Prints NAME=VALUE lines about this Python's vLLM and Ray, importing neither."""

import os
import sys

PACKAGES = ("vllm", "ray", "torch", "grpcio", "huggingface_hub")


def version(folder: str) -> str:
    for name in ("METADATA", "PKG-INFO"):
        try:
            with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    if line.startswith("Version:"):
                        return line.split(":", 1)[1].strip()
        except OSError:
            pass
    return ""


def main() -> None:
    found = {"python": sys.executable, "real_python": os.path.realpath(sys.executable)}
    # The first entry is the working directory, which the server itself will not have.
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
    if not sys.flags.ignore_environment and not sys.flags.no_site:
        found["runs_hooks"] = "yes"
    ray = os.path.join(os.path.dirname(sys.executable), "ray")
    if os.path.isfile(ray):
        found["ray_program"] = ray
    for name, value in found.items():
        sys.stdout.buffer.write(os.fsencode(f"slurm-vllm {name}={value}\n"))


main()
