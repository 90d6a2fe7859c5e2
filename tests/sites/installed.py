"""A cluster on which each host has its own copy of the installation, for tests to break."""

import json
import re
import struct
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import Cluster, Nodes

FOLDER = "/tmp/site"
LINE = f"optional {FOLDER}/spank_vllm.so agent={FOLDER}/slurm-vllm config={FOLDER}/site.toml"


class Installed:
    def __init__(self, make_cluster: Callable[..., Cluster]) -> None:
        self.cluster = make_cluster(Nodes(3), plugstack=LINE, second_net=True)
        self.cluster.allow_in_tmp("site")
        self.hosts = self.cluster.sandbox.hosts
        self.plugstack = self.cluster.sandbox.folder / "etc/plugstack.conf"
        self.plugstack.write_text(f"{LINE}\n")
        for host in self.hosts:
            self.file(host, "").mkdir()
            for name in ("spank_vllm.so", "slurm-vllm"):
                self.file(host, name).symlink_to(self.cluster.bin / name)
        self.settings("")

    def file(self, host: str, name: str) -> Path:
        return self.cluster.tmp(host) / "site" / name

    def settings(self, text: str, *hosts: str) -> None:
        for host in hosts or self.hosts:
            self.file(host, "site.toml").write_text(f"format = 1\n{text}\n")

    def break_plugin(self, host: str, how: str) -> None:
        """Makes it "missing", or built for "another release"."""
        plugin = self.file(host, "spank_vllm.so")
        image = plugin.read_bytes()
        plugin.unlink()
        if how != "missing":
            plugin.write_bytes(for_slurm_21_08(image))

    def doctor(self, *options: str, host: str = "login") -> tuple[int, list[dict[str, Any]]]:
        """Its exit status, and the checks that did not pass."""
        done = self.cluster.run("slurm-vllm", "doctor", "--json", *options, host=host, check=False)
        report = json.loads(done.stdout)
        assert report["ok"] == (done.returncode == 0)
        return done.returncode, [each for each in report["checks"] if each["result"] != "ok"]


def for_slurm_21_08(image: bytes) -> bytes:
    """A plugin with another number in its `plugin_version`, which is all that Slurm compares."""
    version = subprocess.check_output(["/usr/sbin/slurmd", "-V"], text=True)
    year, month = map(int, re.findall(r"\d+", version)[:2])
    symbol = _offset_of(image, b"plugin_version")
    assert image[symbol + 1 : symbol + 3] == bytes([month, year])
    return image[:symbol] + struct.pack("<I", 21 << 16 | 8 << 8) + image[symbol + 4 :]


def _offset_of(image: bytes, name: bytes) -> int:
    """Where in an ELF64 file an exported symbol lies."""
    (table,), (count,) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<H", image, 60)
    # Each is: type, address, offset, size, link.
    sections = [struct.unpack_from("<4xI8xQQQI", image, table + 64 * n) for n in range(count)]
    _, _, start, size, link = next(each for each in sections if each[0] == 11)
    for label, section, address in struct.iter_unpack("<I2xHQ8x", image[start : start + size]):
        if image.startswith(name + b"\0", sections[link][2] + label):
            return int(address - sections[section][1] + sections[section][2])
    raise LookupError(name)
