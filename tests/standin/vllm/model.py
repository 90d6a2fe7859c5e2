"""What vLLM checks of the model, and of the files that flags name, on every node."""

import json
import os
import re

from standin.controls import faults

from vllm.logger import Failure

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def is_path(text):
    return text.startswith(("/", "./", "../"))


def adapters(args):
    """The (name, path) of each of --lora-modules."""
    for module in args["lora_modules"] or []:
        if module.startswith("{"):
            fields = json.loads(module)
            yield fields["name"], fields["path"]
        else:
            yield module.partition("=")[::2]


def check_files(args):
    for name in (args["model"], args["tokenizer"] or ""):
        if is_path(name) and not os.path.exists(name):
            raise Failure(
                f"ValueError: Invalid repository ID or local directory specified: '{name}'."
            )
    template = args["chat_template"]
    if template and not re.search(r"[{}\n]", template) and not os.path.exists(template):
        raise Failure(
            f"ValueError: The supplied chat template string ({template}) appears path-like, "
            "but doesn't exist!"
        )
    folders = [path for _, path in adapters(args)]
    plugins = [args["tool_parser_plugin"], args["reasoning_parser_plugin"]]
    for path in [*filter(is_path, folders), *filter(None, plugins)]:
        os.stat(path)
    draft = args["spec_model"] or json.loads(args["speculative_config"] or "{}").get("model")
    if draft and not is_path(draft) and os.environ.get("HF_HUB_OFFLINE") == "1":
        raise Failure(f"huggingface_hub.errors.LocalEntryNotFoundError: {draft} is not cached")
    if "gated" in faults():
        raise Failure(
            "huggingface_hub.errors.GatedRepoError: 401 Client Error.\n"
            f"Access to model {args['model']} is restricted. You must have access to it and be "
            "authenticated to access it. Please log in."
        )


def check_shape(args):
    """Checks the model's config.json, if it has one, and returns whether it is MoE."""
    try:
        with open(os.path.join(args["model"], "config.json")) as file:
            config = json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        named_moe = re.search(r"moe|mixtral|deepseek-[vr]\d|-a\d+b", args["model"].lower())
        return bool(named_moe or args["enable_expert_parallel"])
    heads, tp = config.get("num_attention_heads", 0), args["tensor_parallel_size"]
    if heads % tp:
        raise Failure(
            f"ValueError: Total number of attention heads ({heads}) must be divisible by "
            f"tensor parallel size ({tp})."
        )
    moe = any(config.get(key) for key in EXPERT_COUNTS)
    if args["enable_expert_parallel"] and not moe:
        raise Failure(
            "ValueError: Number of experts in the model must be greater than 0 when expert "
            "parallelism is enabled."
        )
    return moe
