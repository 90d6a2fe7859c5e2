"""Has vLLM's own command line parse the arguments, and ends before it acts on them.

Releases keep their parser in different modules, but all of them end in argparse. The answer is one
line: `slurm-vllm accepted=`, `slurm-vllm refused=WHY` or `slurm-vllm unchecked=WHY`.
"""

import sys

# Before any other import, as the working directory may hold a file of any name.
if sys.path[:1] == [""]:
    sys.path.pop(0)

import argparse  # noqa: E402
import contextlib  # noqa: E402
import importlib  # noqa: E402
import os  # noqa: E402
from typing import Any, NoReturn  # noqa: E402

PARSE = argparse.ArgumentParser.parse_args


def answer(verdict: str, why: str = "") -> NoReturn:
    os.write(1, os.fsencode(f"\nslurm-vllm {verdict}={' '.join(why.split())}\n"))
    os._exit(0)


def parse_and_end(*arguments: Any, **named: Any) -> NoReturn:
    PARSE(*arguments, **named)
    answer("accepted")


def refuse(_: argparse.ArgumentParser, message: str) -> NoReturn:
    answer("refused", message)


def assume_a_device() -> None:
    """On a login host with no GPU, vLLM cannot work out its flags' defaults."""
    with contextlib.suppress(ImportError, AttributeError):
        platforms: Any = importlib.import_module("vllm.platforms")
        if platforms.current_platform.is_unspecified():
            platforms.current_platform = importlib.import_module("vllm.platforms.cpu").CpuPlatform()


try:
    sys.argv[:1] = ["vllm", "serve"]
    assume_a_device()
    command_line = importlib.import_module("vllm.entrypoints.cli.main")
    vars(argparse)["ArgumentParser"].parse_args = parse_and_end
    vars(argparse)["ArgumentParser"].error = refuse
    command_line.main()
except Exception as error:
    answer("unchecked", f"{type(error).__name__}: {error}")
