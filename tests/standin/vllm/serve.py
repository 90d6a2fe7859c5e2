"""`vllm serve`: the life of a head or a headless node, with vLLM's exit statuses."""

import os
import resource

from standin.controls import Record, faults, scaled
from standin.process import hang, kill_and_reap

from vllm import arguments, http, logger
from vllm.api import Api, enabled
from vllm.engine import on_stop_signals
from vllm.engine_args import EngineArgs
from vllm.group import Group, fork_engine
from vllm.layout import Layout, require
from vllm.logger import Failure, info
from vllm.release import since
from vllm.version import __version__


class Stop(BaseException):
    """SIGTERM or SIGINT arrived."""


def raise_stop():
    on_stop_signals(lambda: None)
    raise Stop


def run(words, subcommand):
    record = Record("vllm")
    try:
        args = arguments.parse(words, subcommand)
        record.update(args=vars(args))
        if "exit-at-start" in (active := faults()):
            return int(active["exit-at-start"] or 1)
        on_stop_signals(raise_stop)
        check_environment()
        servers = count_api_servers(args) if subcommand else 1
        if servers == 0:
            return run_headless(args, record)
        return run_head(args, servers, record)
    except Failure as failure:
        for line in failure.traceback().split("\n"):
            logger.plain(line)
        return 1
    except Stop:
        logger.plain("KeyboardInterrupt: terminated")
        return 130


def check_environment():
    base = os.environ.get("VLLM_RPC_BASE_PATH") or os.environ.get("TMPDIR", "/tmp")
    if len(os.fsencode(base)) > 70:
        raise Failure(f'zmq.error.ZMQError: ipc path "{base}/…" is longer than 107 characters')
    if "VLLM_RPC_BASE_PATH" in os.environ and not os.path.isdir(base):
        raise Failure(f'zmq.error.ZMQError: No such file or directory for ipc path "{base}/…"')


def count_api_servers(args):
    count = args["api_server_count"]
    if args["headless"]:
        require(
            (count or 0) <= (0 if since("0.15") else 1),
            f"--api-server-count={count} cannot be used with --headless",
        )
        return 0
    if count is None:
        count = 1
        if since("0.15") and args["data_parallel_rank"] is None:
            hybrid = args["data_parallel_hybrid_lb"] or args["data_parallel_start_rank"] is not None
            count = args["data_parallel_size_local" if hybrid else "data_parallel_size"] or 1
    require(
        count <= 1 or not (since("0.11.1") and enabled("VLLM_ALLOW_RUNTIME_LORA_UPDATING")),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING cannot be used with api_server_count > 1",
    )
    return count


def log_arguments(args):
    shown = {name: value for name, value in vars(args).items() if value is not None}
    if since("0.29"):
        shown.update({name: "***" for name in ("api_key", "hf_token") if name in shown})
    info(f"vLLM API server version {__version__}", "api_server.py")
    info(f"{'non-default args' if since('0.9') else 'args'}: {shown}", "utils.py")


def run_headless(args, record):
    layout = EngineArgs(**vars(args)).create_engine_config(headless=True)
    args = layout.args
    if layout.part:
        info(
            f"Launching vLLM (v{__version__}) headless multiproc executor, with head node address "
            f"{args['master_addr']}:{args['master_port']} for torch.distributed process group.",
            "serve.py",
        )
    else:
        info(
            f"Launching {layout.local} data parallel engine(s) in headless mode, with head node "
            "address tcp://{}:{}.".format(*layout.rpc_address),
            "serve.py",
        )
    children = []
    try:
        for job in layout.local_jobs():
            children.append(fork_engine({**job, "head_address": layout.rpc_address}))
        record.children(children)
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    except Stop:
        pass
    finally:
        on_stop_signals(lambda: None)
        kill_and_reap(children)
    info("Shutting down.", "serve.py")
    return 0


def run_head(args, servers, record):
    log_arguments(args)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65535), most_files))
    sock = http.bind(args, share_port=servers > 1 or not since("0.25"))
    group = Group(Layout(args))
    try:
        group.start(close=[sock])
        record.children(group.children)
        patience = os.environ.get("VLLM_ENGINE_READY_TIMEOUT_S", "600") if since("0.14") else 600
        group.wait_until_ready(scaled(patience) if servers > 1 else None)
        api = Api(args, group)
        server = http.Server(args, sock, api.handle)
        try:
            server.start()
            announce(server.url, api.routes, servers)
            return outlast_engines(group, api, server, servers)
        except Stop:
            server.close()
            api.drain(args["shutdown_timeout"] or 0)
            for line in ("Shutting down", "Application shutdown complete."):
                logger.plain(f"INFO:     {line}")
            return 0
    finally:
        on_stop_signals(lambda: None)
        group.stop()


def announce(url, routes, servers):
    for index in range(servers):
        name = "server" if since("0.18") else f"API server {index}"
        info(f"Starting vLLM {name} on {url}", "api_server.py")
        info("Available routes are:", "launcher.py")
        for method, path in routes if index == 0 else ():
            info(f"Route: {path}, Methods: {method}", "launcher.py")
        logger.plain(f"INFO:     Started server process [{os.getpid()}]")
        logger.plain("INFO:     Waiting for application startup.")
        logger.plain("INFO:     Application startup complete.")


def outlast_engines(group, api, server, servers):
    own_engine = group.wait_for_death()
    api.engine_dead = True
    logger.log(
        "ERROR",
        "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. "
        "See stack trace (above) for the root cause.",
        "async_llm.py",
    )
    if enabled("VLLM_KEEP_ALIVE_ON_ENGINE_DEATH"):
        hang()
    server.close()
    api.drain(1)
    if servers == 1:
        logger.plain("INFO:     Shutting down")
        return 0
    if own_engine:
        raise Failure("RuntimeError: Process EngineCore died with exit code 1")
    # The API servers have exited with 0, which their parent does not take for a failure.
    return hang()
