"""`LLM`'s arguments as vLLM's flags, which is what plans are made of, and back again."""

from __future__ import annotations

import json
import os
from typing import Any

# A key has no place in a command line, and only the script's own instance applies a template.
UNSEEN = ("hf_token", "chat_template")
LONGEST = 4096
# Stands for a value that only Python can hold.
OPAQUE = "?"


def _text(name: str, value: Any) -> str:
    if isinstance(value, (str, os.PathLike)):
        text = os.fsdecode(value)
    elif name == "device_ids":
        text = ",".join(map(str, value))
    else:
        try:
            text = json.dumps(value)
        except (TypeError, ValueError):
            return OPAQUE
        if json.loads(text) != value:
            return OPAQUE
    return text if text and len(text) <= LONGEST and "\0" not in text else OPAQUE


def as_flags(arguments: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flag = "--" + name.replace("_", "-")
        if value is not None and value is not False and name not in UNSEEN and name[0] != "_":
            flags.append(flag if value is True else f"{flag}={_text(name, value)}")
    return flags


def _parsed(words: list[str]) -> dict[str, str | None]:
    """A plan puts the model first, and adds its own flags with their values as further words."""
    found: dict[str, str | None] = {}
    name = "model"
    for word in words:
        if word.startswith("--"):
            flag, has_value, value = word[2:].partition("=")
            name = flag.replace("-", "_")
            found[name] = value if has_value else None
        else:
            found[name] = word
    return found


def as_planned(arguments: dict[str, Any], flags: list[str], plan: list[str]) -> dict[str, Any]:
    """`arguments`, which were given as `flags`, with the changes that make those the `plan`."""
    before, after = _parsed(flags), _parsed(plan)
    planned = {name: it for name, it in arguments.items() if name in after or name not in before}
    for name, text in after.items():
        if name in before and before[name] == text:
            continue
        if text is None:
            planned[name] = True
        elif isinstance(arguments.get(name), (dict, list)):
            planned[name] = json.loads(text)
        else:
            planned[name] = int(text) if text.isdigit() and name != "served_model_name" else text
    return planned
