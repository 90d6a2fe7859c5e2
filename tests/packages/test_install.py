"""The packages in a clean Debian 13 root with Slurm 24.11: install, activate, upgrade, remove."""

import json
import shutil

import pytest

from harness import wait_until
from harness.paths import CACHE, ROOT
from packages.build import make, run
from packages.root import WORK

pytestmark = [pytest.mark.packages, pytest.mark.timeout(900)]
BUILD = ROOT / "target/slurm-24.11"
ROOT_LIBRARIES = CACHE / "roots/24.11/usr/lib"
ACTIVATE = "echo 'include /usr/share/slurm-vllm/10-vllm.conf' >>/etc/slurm/plugstack.conf"
REQUEST = '{"model": "m", "prompt": "a", "max_tokens": 1}'


class Debs:
    kind = "deb"

    def __init__(self, root):
        self.root = root

    def install(self, *files):
        for file in files:
            shutil.copy(file, self.root.files / "opt")
        self.root.run("dpkg", "--install", *(f"/opt/{file.name}" for file in files))

    def remove(self):
        self.root.run("dpkg", "--purge", "slurm-vllm-plugin", "slurm-vllm")


class Rpms(Debs):
    """This machine's dnf, on the root's files."""

    kind = "rpm"

    def __init__(self, root):
        self.root = root
        glibc = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "ld-*")
        self.install(self.libraries("system", *glibc, "libgcc_s.so.1"))
        self.install(self.libraries("slurm", "libslurm.so.??"))

    def libraries(self, name, *patterns):
        """An empty package that tells dnf of libraries which the root has from Debian."""
        found = (file for each in patterns for file in ROOT_LIBRARIES.glob(f"*-linux-gnu/{each}"))
        provided = run("/usr/lib/rpm/elfdeps", "--provides", *found).split()
        fields = [f"Name: {name}", "Version: 1", "Release: 1", "Summary: -", "License: -"]
        fields += [f"Provides: {each}" for each in [*provided, "rtld(GNU_HASH)"]]
        spec = self.root.folder / f"{name}.spec"
        spec.write_text("\n".join([*fields, "%description", "%files"]))
        run("rpmbuild", "-bb", "--define", f"_topdir {self.root.folder}/rpmbuild", spec)
        return next(self.root.folder.glob(f"rpmbuild/RPMS/*/{name}-1-1.*.rpm"))

    def dnf(self, *arguments):
        enter = ("nsenter", "-t", str(self.root.holder.pid), "-m")
        place = (f"--installroot={self.root.path}", "--releasever=1", "--setopt=reposdir=/dev/null")
        return run(*enter, "dnf", "--assumeyes", *place, *arguments)

    def install(self, *files):
        self.dnf("install", *files)

    def remove(self):
        self.dnf("remove", "slurm-vllm")


@pytest.mark.parametrize("manager", [Debs, Rpms])
def test_from_installing_to_removing(root, manager):
    assert (BUILD / "slurm-vllm").exists(), "nothing is built for 24.11; run `make test-packages`"
    packages = manager(root)
    old, new = (make(manager.kind, BUILD, root.folder, release) for release in (1, 2))
    root.run("python3", "/opt/lab/standin/install.py", "/opt/engine")
    root.cluster("up", "2", "8")
    work = root.files / WORK
    (work / "job.sh").write_text("#!/bin/bash\n/opt/engine/bin/vllm serve m --port 8000\n")
    headline = ("run", "sbatch", "--parsable", "--vllm-tp=2", "--vllm-instances=8", "job.sh")

    def hosts_that_answer():
        curl = ("curl", "-sf", "-H", "Content-Type: application/json", "-d", REQUEST)
        said = root.cluster("run", *curl, *["http://n1:8000/v1/completions"] * 16).stdout
        answers = json.loads(f"[{said.replace('}{', '},{')}]")
        return {host for answer in answers for host in answer["standin"]["hosts"]}

    def serve():
        job = root.cluster(*headline).stdout.strip()
        root.cluster("run", "timeout", "300", "slurm-vllm", "url", "--wait", job)
        assert hosts_that_answer() == {"n1", "n2"}
        return job

    def stop(job):
        root.cluster("run", "slurm-vllm", "stop", job)
        wait_until(lambda: not root.cluster("run", "squeue", "-h").stdout, "the job to end")

    packages.install(old[0])
    plan = root.run("slurm-vllm", "plan", "--cluster=2x8", "--tp=16", "--", "vllm", "serve", "m")
    assert "on 2 nodes" in plan.stdout
    packages.install(old[1])
    assert "unrecognized option" in root.cluster(*headline, check=False).stderr
    advice = root.cluster("run", "slurm-vllm", "doctor", check=False).stdout
    assert "add `include /usr/share/slurm-vllm/10-vllm.conf`" in advice

    root.cluster("on", "login", "sh", "-c", ACTIVATE)
    root.run("cp", "/usr/share/slurm-vllm/site.toml", "/etc/slurm-vllm/")
    report = root.cluster("run", "slurm-vllm", "doctor", "--nodes").stdout
    assert "/etc/slurm-vllm/site.toml is valid" in report and "n2: network" in report
    job = serve()

    before = root.run("stat", "-c", "%i %z", "/usr/bin/slurm-vllm").stdout
    packages.install(*new)
    assert root.run("stat", "-c", "%i %z", "/usr/bin/slurm-vllm").stdout != before
    assert hosts_that_answer() == {"n1", "n2"}
    assert "serving" in root.cluster("run", "slurm-vllm", "status", job).stdout
    stop(job)
    stop(serve())

    # The line in plugstack.conf and the site's own settings stay, and harm nothing.
    packages.remove()
    left = root.run("find", "/usr", "/etc", "-name", "*vllm*").stdout
    assert left == "/etc/slurm-vllm\n"
    plain = root.cluster("run", "srun", "-N2", "echo", "plain")
    assert (plain.stdout, plain.stderr) == ("plain\nplain\n", "")
    assert root.cluster("run", "sinfo", "-h", "-R").stdout == ""


def test_dnf_keeps_the_plugin_with_its_slurm_release(root):
    packages = Rpms(root)
    program, plugin = make("rpm", BUILD, root.folder)
    packages.dnf("remove", "slurm")
    with pytest.raises(AssertionError, match=r"nothing provides libslurm\.so\.42"):
        packages.install(program, plugin)
    packages.install(program)
    assert root.run("slurm-vllm", "--version").stdout.startswith("slurm-vllm ")
