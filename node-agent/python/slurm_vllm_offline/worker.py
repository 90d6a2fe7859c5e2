"""What the workers of `run-batch` and of `LLM` share: their job, their seed and their ranks.

The words are `[-m] VERB FLAGS…`, with `--uds PATH` for an instance's head and `--headless` for its
ranks on other nodes.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from .link import fail

# Instances count up from the script's seed. These keep clear of all of them.
RUN_STRIDE, ATTEMPT_STRIDE = 1 << 16, 1 << 24


class _Configured(BaseException):
    """Leaves vLLM's entry point with the configuration that it has made."""


def _adjust_configuration(attempt: int, is_headless: bool) -> None:
    from vllm import EngineArgs

    create = EngineArgs.create_engine_config
    # A new start with the old seed would repeat the samples of the old one.
    offset = int(os.environ["SLURM_VLLM_RUN"]) * RUN_STRIDE + attempt * ATTEMPT_STRIDE

    def create_engine_config(args: Any, *more: Any, **named: Any) -> Any:
        EngineArgs.create_engine_config = create
        if offset:
            args.seed = ((args.seed or 0) + offset) % (1 << 32)
        if is_headless:
            raise _Configured(create(args, *more, **{**named, "headless": True}))
        return create(args, *more, **named)

    EngineArgs.create_engine_config = create_engine_config


def _follow(config: Any) -> None:
    """Runs vLLM's own headless ranks. Defaults differ by entry point, so they get the head's."""
    from vllm import EngineArgs
    from vllm.entrypoints.cli.main import main

    EngineArgs.create_engine_config = lambda *_, **__: config
    sys.argv[1:] = ["serve", config.model_config.model, "--headless"]
    main()


def main() -> None:
    folder, words = sys.path[0], sys.argv[1:]
    job_file = os.path.join(folder, "job.json")
    with open(job_file) as file:
        job = json.load(file)
    if words[0] == "-m":
        job.setdefault("path", [os.getcwd(), *sys.path])
        del words[0]
    sys.path[:] = [*job.get("path", sys.path), folder]
    verb, *flags = words
    path = None
    if "--uds" in flags:
        at = flags.index("--uds")
        path = flags[at + 1]
        del flags[at : at + 2]
    else:
        flags.remove("--headless")
    try:
        if verb == "llm":
            from . import llm_worker

            llm_worker.check_patches(job, path)
            _adjust_configuration(0, is_headless=not path)
            llm_worker.run(job, flags, str(path))
        else:
            from . import batch_worker

            _adjust_configuration(job["attempt"], is_headless=not path)
            batch_worker.run(flags, str(path), job_file)
    except _Configured as configured:
        _follow(configured.args[0])
    except Exception as error:
        fail(error)
