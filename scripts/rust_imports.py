"""Reads which paths a Rust crate's modules name, without compiling it.

Comments, strings and everything under `#[cfg(test)]` are left out.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Names = tuple[str, ...]

TOKEN = re.compile(
    r"""(?P<ignored>\s+ | //[^\n]*
          | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | [bc]?"(?:\\.|[^"\\])*"
          | b?'(?:\\.[^']*|[^'\\])' | '\w+)
        | /\* | :: | \.\. | (?:r\#)?\w+ | .""",
    re.VERBOSE | re.DOTALL,
)
COMMENT_MARK = re.compile(r"/\*|\*/")
CLOSERS = {"(": ")", "[": "]", "{": "}"}
DEFINERS = {"const", "enum", "fn", "mod", "static", "struct", "trait", "type", "union"}


class Token(NamedTuple):
    text: str
    line: int


class Mention(NamedTuple):
    path: Names
    file: Path
    line: int
    # The names that the item around it defines. An `impl` counts as a part of its type.
    owners: Names
    is_import: bool = False


@dataclass
class Module:
    path: Names
    mentions: list[Mention] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)
    imported: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)


def tokenize(source: str) -> list[Token]:
    tokens, position, line = [], 0, 1
    while found := TOKEN.match(source, position):
        end = found.end()
        if found[0] == "/*":
            end = end_of_comment(source, position)
        elif not found["ignored"]:
            tokens.append(Token(found[0].removeprefix("r#"), line))
        line += source.count("\n", position, end)
        position = end
    return tokens


def end_of_comment(source: str, start: int) -> int:
    depth = 0
    for mark in COMMENT_MARK.finditer(source, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(source)


def texts(tokens: list[Token]) -> Names:
    return tuple(token.text for token in tokens)


def after_group(tokens: list[Token], start: int) -> int:
    """The index after the token at `start`, or after its closing bracket if it opens one."""
    depth = 0
    for index in range(start, len(tokens)):
        depth += (tokens[index].text in CLOSERS) - (tokens[index].text in CLOSERS.values())
        if depth <= 0:
            return index + 1
    return len(tokens)


def end_of_item(tokens: list[Token], start: int) -> int:
    """The index after the item, statement, field or match arm that begins at `start`."""
    index, ends = start, {";", "{", ","}
    while index < len(tokens) and tokens[index].text not in CLOSERS.values():
        text = tokens[index].text
        index = after_group(tokens, index)
        if text in ends:
            break
        if text in ("use", "let"):
            ends = {";"}
        elif text in DEFINERS or text == "impl":
            ends.discard(",")
    return max(index, start + 1)


def without_tests(tokens: list[Token]) -> list[Token]:
    kept, index = [], 0
    while index < len(tokens):
        if tokens[index].text == "#" and "".join(texts(tokens[index:][:7])) == "#[cfg(test)]":
            index = end_of_item(tokens, index)
        else:
            kept.append(tokens[index])
            index += 1
    return kept


def use_tree(tokens: list[Token], prefix: Names = ()) -> Iterator[tuple[Names, Token]]:
    """Each path of a `use` tree, with the token of the name that it binds."""
    path, name, index = prefix, None, 0
    while index < len(tokens):
        token, end = tokens[index], after_group(tokens, index)
        if token.text == "{":
            yield from use_tree(tokens[index + 1 : end - 1], path)
            name = None
        elif token.text == ",":
            yield from [(path, name)] if name else []
            path, name = prefix, None
        elif token.text == "as":
            name, end = tokens[end], end + 1
        elif token.text == "self" and path:
            name = Token(path[-1], token.line)
        elif token.text != "::":
            path, name = (*path, token.text), token
        index = end
    yield from [(path, name)] if name else []


def header_of(item: list[Token]) -> Names:
    """An item's words outside brackets, which leaves out its attributes and its body."""
    words, index = [], 0
    while index < len(item):
        words += [item[index].text] if item[index].text.isidentifier() else []
        index = after_group(item, index)
    return tuple(words)


def name_defined_by(header: Names) -> str | None:
    for word, following in zip(header, header[1:], strict=False):
        if word == "impl":
            break
        if word in (*DEFINERS, "macro_rules") and following not in ("fn", "mut", "unsafe"):
            return following
    return None


class Crate:
    def __init__(self, source: Path) -> None:
        self.modules: dict[Names, Module] = {}
        # Beside a library, main.rs is a crate of its own that can only import from it.
        library = source / "lib.rs"
        self._read_file((), library if library.exists() else source / "main.rs", source)

    def _read_file(self, path: Names, file: Path, folder: Path) -> None:
        self._read(path, without_tests(tokenize(file.read_text())), file, folder)

    def _read(self, path: Names, tokens: list[Token], file: Path, folder: Path) -> None:
        module = self.modules.setdefault(path, Module(path))
        index = 0
        while index < len(tokens):
            item = tokens[index : end_of_item(tokens, index)]
            index += len(item)
            header = header_of(item)
            name = name_defined_by(header)
            module.defined.update([name] if name else [])
            if name and "macro_export" in texts(item) and path:
                self.modules[()].imported[name] = ("crate", *path, name)
            if not name or header[-2] != "mod":
                owners = (name,) if name else header if "impl" in header else ()
                self._note_paths(module, item, file, owners)
            elif item[-1].text == "}":
                body = item[texts(item).index("{") + 1 : -1]
                self._read((*path, name), body, file, folder / name)
            else:
                flat = folder / f"{name}.rs"
                own = flat if flat.exists() else folder / name / "mod.rs"
                self._read_file((*path, name), own, folder / name)

    @staticmethod
    def _note_paths(module: Module, item: list[Token], file: Path, owners: Names) -> None:
        words, index = (*texts(item), "", ""), 0
        while index < len(item):
            end = index + 1
            if words[index] == "use" and words[end] != "<":
                end = end_of_item(item, index)
                for path, name in use_tree(item[index + 1 : end - 1]):
                    module.mentions.append(Mention(path, file, name.line, owners, is_import=True))
                    if name.text == "*":
                        module.globs.append(path[:-1])
                    elif path != (name.text,):
                        module.imported[name.text] = path
            elif words[index] == "pub" and words[end] == "(" and words[end + 1] == "in":
                end = after_group(item, end)
            elif words[index].isidentifier():
                while words[end] == "::" and words[end + 1].isidentifier():
                    end += 2
                # A method keeps its dot, so that it is not taken for an item of that name.
                dot = (".",) if words[index - 1] == "." else ()
                path = (*dot, *words[index:end:2])
                is_field = words[end] != "(" if dot else len(path) == 1 and words[end] == ":"
                if not is_field:
                    module.mentions.append(Mention(path, file, item[index].line, owners))
            index = end

    def resolve(self, module: Module, path: Names, seen: frozenset[Names] = frozenset()) -> Names:
        """Spells a path from `crate` or from another crate's name."""
        if not path:
            return ("crate", *module.path)
        first, rest = path[0], path[1:]
        starts = {"crate": (), "self": module.path, "super": module.path[:-1]}
        if first in starts:
            return self.resolve(self.modules[starts[first]], rest, seen)
        here = (*module.path, first)
        if first == "*" or (rest and here in self.modules):
            return ("crate", *here, *rest)
        if first in module.imported and here not in seen:
            return self.resolve(module, (*module.imported[first], *rest), seen | {here})
        if first in module.defined:
            return ("crate", *here, *rest)
        for glob in module.globs if here not in seen else []:
            origin = self.resolve(module, glob, seen | {here})
            source = self.modules.get(origin[1:]) if origin[0] == "crate" else None
            if source and (first in source.defined or first in source.imported):
                return self.resolve(source, path, seen | {here})
        return path
