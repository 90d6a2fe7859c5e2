"""The command line of `vllm serve`, with the options of the installed release."""

import argparse
import functools
import json
import os
import re

from vllm.logger import Failure, log
from vllm.release import since

DEFAULTS = {
    "model": "Qwen/Qwen3-0.6B",
    "port": 8000,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "data_parallel_size": 1,
    "data_parallel_backend": "mp",
    "nnodes": 1,
    "node_rank": 0,
    "master_addr": "127.0.0.1",
    "master_port": 29501,
    "seed": 0,
    "gpu_memory_utilization": 0.9,
}


def size(text):
    if not re.fullmatch(r"-?\d+(\.\d+)?[kKmMgGtT]?|auto", text):
        raise ValueError(text)
    return int(text) if text.isdigit() else text


KINDS = {
    "str": {},
    "int": {"type": int},
    "size": {"type": size},
    "float": {"type": float},
    "flag": {"action": "store_true"},
    "bool": {"action": argparse.BooleanOptionalAction},
    "list": {"nargs": "+"},
    "append": {"action": "append"},
    "opt": {"nargs": "?", "const": True},
}


class Arguments(argparse.Namespace):
    """Holds only what was given. Anything else reads as its default."""

    def __getitem__(self, name):
        return vars(self).get(name, DEFAULTS.get(name))


def options():
    """(names, kind) of each option of this release."""
    has = functools.cache(since)
    with open(os.path.join(os.path.dirname(__file__), "flags.txt")) as table:
        for row in table:
            if not row.startswith("#"):
                name, kind, first, gone, *short = row.split()
                if has(first) and (gone == "-" or not has(gone)):
                    yield [name, *short], kind


def make_parser(prog):
    parser = argparse.ArgumentParser(
        prog=prog,
        usage=f"{prog} [model_tag] [options]",
        argument_default=argparse.SUPPRESS,
        formatter_class=functools.partial(argparse.HelpFormatter, width=100),
    )
    parser.add_argument("model_tag", nargs="?", default=None)
    # A group skips a check of each option, which would double the time to start.
    group = parser.add_argument_group("vLLM")
    for names, kind in options():
        group.add_argument(*names, **KINDS[kind])
    return parser


def move_model_first(words):
    for index, word in enumerate(words):
        name, equals, model = word.partition("=")
        if name == "--model":
            advice = (
                "With `vllm serve`, you should provide the model as a positional argument "
                "or in a config file instead of via the `--model` option."
            )
            if not since("0.11.1"):
                raise Failure(f"ValueError: {advice}")
            log("WARNING", advice, "argparse_utils.py")
            if equals:
                return [model, *words[:index], *words[index + 1 :]]
            return [words[index + 1], *words[:index], *words[index + 2 :]]
    return words


def config_words(path):
    from vllm.config_file import load

    if not path.endswith((".yaml", ".yml")):
        raise Failure("ValueError: Config file must be of a yaml/yml type.")
    negatable = {names[0] for names, kind in options() if kind == "bool"}
    words = []
    for key, value in load(path).items():
        if value is True:
            words.append(f"--{key}")
        elif value is False:
            if since("0.28") and f"--{key}" in negatable:
                words.append(f"--no-{key}")
        elif isinstance(value, list):
            words += [f"--{key}", *map(str, value)] if value else []
        else:
            words += [f"--{key}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def insert_config(words, subcommand):
    if words.count("--config") > 1:
        raise Failure("AssertionError: More than one config file specified!")
    index = words.index("--config")
    if index == len(words) - 1:
        raise Failure("ValueError: No config file specified!")
    inserted = config_words(words[index + 1])
    start = int(subcommand and not words[0].startswith("-"))
    if subcommand and not start and "--model" not in inserted:
        raise Failure("ValueError: No model specified! Please specify model.")
    return [*words[:start], *inserted, *words[start:index], *words[index + 2 :]]


def normalise(word):
    if word.startswith("--"):
        return [re.sub(r"^[^.=]*", lambda name: name[0].replace("_", "-"), word)]
    if re.fullmatch(r"-O=?\d", word):
        return ["--optimization-level" if since("0.12") else "-O", word[-1]]
    return [word]


def merge_dotted(words):
    """Turns `--x.a.b v` and `--x.list+ v` into one JSON value of `--x`, placed last."""
    plain, merged = [], {}
    remaining = iter(words)
    for word in remaining:
        name, equals, text = word.partition("=")
        if not re.match(r"--?[a-zA-Z][\w-]*\.", name):
            plain.append(word)
            continue
        text = text if equals else next(remaining, "")
        *path, leaf = name.removesuffix("+").split(".")
        table = merged
        for key in path:
            table = table.setdefault(key, {})
        if name.endswith("+"):
            table.setdefault(leaf, []).extend(text.split(","))
            continue
        try:
            table[leaf] = json.loads(text)
        except ValueError:
            table[leaf] = text
    for name, table in merged.items():
        plain += [name, json.dumps(table)]
    return plain


def parse(words, subcommand):
    if subcommand:
        words = move_model_first(words)
    if "--config" in words:
        words = insert_config(words, subcommand)
    words = [part for word in words for part in normalise(word)]
    if since("0.9"):
        words = merge_dotted(words)
    parser = make_parser("vllm serve" if subcommand else "api_server.py")
    args = parser.parse_args(words, Arguments())
    for name, text in vars(args).items():
        if name.endswith("_config") and isinstance(text, str) and text.startswith("{"):
            try:
                json.loads(text)
            except ValueError:
                parser.error(f"argument --{name.replace('_', '-')}: invalid JSON: {text}")
    if subcommand and args.model_tag is not None:
        args.model = args.model_tag
    return args
