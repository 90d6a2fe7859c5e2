"""What `make install`, `make rpm` and `make deb` put where."""

import re
import subprocess

import pytest

from harness.paths import BUILD
from packages.build import make, run

pytestmark = pytest.mark.packages
COMMANDS = [
    "doctor",
    "logs",
    "plan",
    "salloc",
    "sbatch",
    "scale",
    "serve",
    "srun",
    "status",
    "stop",
    "url",
]


def files_in(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def test_make_install_and_uninstall(folder):
    places = (f"DESTDIR={folder}", "PREFIX=/opt/x")
    run("make", "install", *places)
    assert files_in(folder / "opt/x") == sorted(
        [
            "bin/slurm-vllm",
            "lib/slurm/spank_vllm.so",
            "share/bash-completion/completions/slurm-vllm",
            "share/fish/vendor_completions.d/slurm-vllm.fish",
            "share/man/man1/slurm-vllm.1",
            *(f"share/man/man1/slurm-vllm-{name}.1" for name in COMMANDS),
            "share/man/man7/slurm-vllm-options.7",
            "share/slurm-vllm/10-vllm.conf",
            "share/slurm-vllm/site.toml",
            "share/zsh/site-functions/_slurm-vllm",
        ]
    )
    line = (folder / "opt/x/share/slurm-vllm/10-vllm.conf").read_text()
    assert line == "optional /opt/x/lib/slurm/spank_vllm.so agent=/opt/x/bin/slurm-vllm\n"
    run("make", "uninstall", *places)
    assert files_in(folder) == []


def test_man_pages_and_completions_have_every_option(folder):
    run(BUILD / "slurm-vllm", "generate", "--into", folder)
    help_text = run(BUILD / "slurm-vllm", "serve", "--help")
    options = set(re.findall(r"^ +--([a-z-]+)", help_text, re.M))
    assert {"tp", "instances", "idle-timeout"} < options
    page = run("env", "LC_ALL=C", "man", "--local-file", folder / "man/man7/slurm-vllm-options.7")
    assert set(re.findall(r"^ +--vllm-([a-z-]+)", page, re.M)) == options

    bash = folder / "bash-completion/completions/slurm-vllm"
    complete = (
        '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1));'
        '$(complete -p slurm-vllm | grep -o "_slurm[^ ]*") "$1" "${@: -1}" "${@: -2:1}";'
        'echo "${COMPREPLY[@]}"'
    )
    offered = run("bash", "-c", complete, bash, "slurm-vllm", "").split()
    assert sorted(word for word in offered if word[0] != "-") == COMMANDS
    assert run("bash", "-c", complete, bash, "slurm-vllm", "serve", "--ins") == "--instances\n"
    fish = folder / "fish/vendor_completions.d/slurm-vllm.fish"
    ask = "source $argv[1]; complete -C 'slurm-vllm serve --ins'"
    assert run("fish", "--no-config", "-c", ask, fish).startswith("--instances\t")
    zsh = folder / "zsh/site-functions/_slurm-vllm"
    run("zsh", "-n", zsh)
    assert all(f"--{name}" in zsh.read_text() for name in options)


def soname():
    return re.search(r"libslurm\.so\.(\d+)", run("/sbin/ldconfig", "-p"))[1]


def test_the_rpms(folder):
    main, plugin = make("rpm", BUILD, folder)
    needs = [run("rpm", "-qp", "--requires", each) for each in (main, plugin)]
    assert "slurm" not in needs[0] and "GLIBC_2." in needs[0]
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", "".join(needs))) <= 28
    assert f"libslurm.so.{soname()}()(64bit)" in needs[1]
    assert re.search(r"^slurm-vllm\S* = \d", needs[1], re.M)
    assert re.search(r"-1\.sl\d{4}\.", plugin.name)
    assert run("rpm", "-qp", "--scripts", main, plugin) == ""
    assert "/etc/slurm/" not in run("rpm", "-qpl", main, plugin)
    run("rpmlint", "--strict", "--ignore-unused-rpmlintrc", "-rpackaging/rpmlintrc", main, plugin)


def test_the_debs(folder):
    main, plugin = make("deb", BUILD, folder)
    needs = [run("dpkg-deb", "--field", each, "Depends") for each in (main, plugin)]
    assert "slurm" not in needs[0] and "libc6 (>= 2." in needs[0]
    assert f"libslurm{soname()} |" in needs[1] and "slurm-vllm (= " in needs[1]
    for package in (main, plugin):
        control = subprocess.check_output(["dpkg-deb", "--ctrl-tarfile", package])
        scripts = subprocess.check_output(["tar", "t"], input=control).split()
        assert scripts == [b"./", b"./control", b"./md5sums"]
        assert "/etc/slurm/" not in run("dpkg-deb", "--contents", package)
    run("lintian", "--allow-root", "--fail-on", "error,warning", main, plugin)
