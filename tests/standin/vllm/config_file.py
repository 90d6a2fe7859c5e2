"""The part of YAML that `--config` files use: mappings, lists, scalars and comments."""

import json
import re

QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*'"""
COMMENT = re.compile(rf"(?<![^\s\[{{,:])({QUOTED})|(?:^|\s)#.*")
ENTRY = re.compile(rf"({QUOTED}|[^\s\"'].*?)\s*:(?:\s+(.*))?$")
FLOW_TOKEN = re.compile(rf"\s*({QUOTED}|[\[\]{{}},:]|(?:[^\[\]{{}},:]|:(?=\S))+)")
WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def scalar(text):
    text = text.strip()
    if text.startswith('"'):
        return json.loads(text)
    if text.startswith("'"):
        return text[1:-1].replace("''", "'")
    if text in ("", "~", "null"):
        return None
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    if re.fullmatch(r"[-+]?\d*\.\d+", text):
        return float(text)
    return WORDS.get(text.lower(), text)


def flow(tokens):
    token = tokens.pop(0)
    if token not in ("[", "{"):
        return scalar(token)
    items = []
    while tokens[0] not in ("]", "}"):
        if tokens[0] in (",", ":"):
            tokens.pop(0)
        else:
            items.append(flow(tokens))
    tokens.pop(0)
    return items if token == "[" else dict(zip(items[::2], items[1::2], strict=True))


def value(text):
    return flow(FLOW_TOKEN.findall(text)) if text[0] in "[{" else scalar(text)


def block(lines):
    """Takes one mapping or list off the front of `lines`, which are (indent, text)."""
    indent = lines[0][0]
    if lines[0][1].startswith("- "):
        items = []
        while lines and lines[0][0] == indent and lines[0][1].startswith("- "):
            items.append(value(lines.pop(0)[1][2:].strip()))
        return items
    mapping = {}
    while lines and lines[0][0] >= indent:
        depth, text = lines.pop(0)
        entry = ENTRY.match(text)
        if not entry or depth > indent:
            raise ValueError(f"the stand-in cannot read this YAML line: {text}")
        key, rest = scalar(entry[1]), entry[2]
        if rest and rest[0] in "|>":
            parts = []
            while lines and lines[0][0] > indent:
                parts.append(lines.pop(0)[1])
            ending = "" if rest.endswith("-") else "\n"
            mapping[key] = ("\n" if rest[0] == "|" else " ").join(parts) + ending
        elif rest:
            mapping[key] = value(rest)
        elif lines and (lines[0][0] > indent or lines[0][1].startswith("- ")):
            mapping[key] = block(lines)
        else:
            mapping[key] = None
    return mapping


def load(path):
    with open(path, encoding="utf-8-sig") as file:
        bare = [COMMENT.sub(lambda found: found[1] or "", line).rstrip() for line in file]
    lines = [
        (len(line) - len(line.lstrip()), line.lstrip())
        for line in bare
        if line not in ("", "---", "...")
    ]
    if not lines:
        raise ValueError(f"{path} is empty")
    return block(lines)
