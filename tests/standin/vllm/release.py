"""The release that this installation behaves as."""

import re

from vllm.version import __version__


def numbers(version):
    return tuple(map(int, re.match(r"\d+(\.\d+)*", version)[0].split(".")))


RELEASE = numbers(__version__)


def since(version):
    return numbers(version) <= RELEASE
