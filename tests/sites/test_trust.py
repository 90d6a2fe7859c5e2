"""What docs/trust.md promises: a broken plugin stops nothing else, and odd jobs break nothing."""

import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from sites.installed import Installed

COMPLAINT = "plugin-is-not-loaded-on-this-node"
FROM_FILE = "--export-file=variables"
JOBS = int(os.environ.get("SLURM_VLLM_MIXED_JOBS", "80"))

pytestmark = pytest.mark.needs_plugin("these are about what it does on a node")


@pytest.fixture
def site(make_cluster):
    return Installed(make_cluster)


@pytest.mark.parametrize("how", ["missing", "another release"])
def test_a_node_without_the_plugin_runs_other_jobs_and_never_ours_in_silence(site, how):
    cluster = site.cluster
    site.break_plugin("n2", how)
    ours = ("--vllm-tp=1", "-w", "n2")
    plain = cluster.submit("echo plain", "-w", "n2")
    cluster.write("variables", "A=1\0BASH_ENV=/dev/null\0")
    stopped = [cluster.submit("vllm serve m", *ours, *more) for more in ([], [FROM_FILE])]
    complaining = [
        cluster.submit("#!/bin/sh\ntrue", *ours),
        cluster.sbatch(*ours, "--wrap=true"),
        cluster.submit("true", *ours, "--export=NONE"),
        cluster.submit("true", *ours, "--export=A=1,PATH"),
        cluster.submit("#!/bin/sh\ntrue", *ours, "--export=NIL"),
        cluster.submit("#!/bin/sh\ntrue", *ours, FROM_FILE),
        cluster.submit("srun -N1 -n1 -w n2 true", "--vllm-tp=1", "-N2", "-w", "n[1-2]"),
    ]
    assert (plain.wait(), plain.output()) == (0, "plain\n")
    for job in stopped:
        assert job.wait() != 0 and not cluster.records()
        assert "is not loaded on this node" in job.output() and "slurm-vllm doctor" in job.output()
    for job in complaining:
        job.wait()
        assert COMPLAINT in job.output()
    for export in ("--export=ALL", "--export=NONE", "--export=NIL"):
        assert COMPLAINT in cluster.run("srun", *ours, export, "/bin/true", check=False).stderr
    assert cluster.run("srun", "-w", "n2", "echo", "plain").stdout == "plain\n"


@pytest.mark.parametrize("how", ["missing", "another release"])
def test_a_login_host_without_the_plugin_refuses_only_our_options(site, how):
    cluster = site.cluster
    site.break_plugin("login", how)
    assert cluster.run("srun", "echo", "plain").stdout == "plain\n"
    script = cluster.write("job.sh", "#!/bin/sh\n#SBATCH --vllm-tp=2\ntrue\n")
    for command in (["sbatch", script], ["srun", "--vllm-tp=2", "true"]):
        refused = cluster.run(*command, check=False)
        assert refused.returncode != 0 and "unrecognized option '--vllm-tp=2'" in refused.stderr


def test_a_node_without_the_program_fails_our_job_alone(site):
    site.file("n1", "slurm-vllm").unlink()
    ours = site.cluster.submit("echo ran", "--vllm-tp=1", "-w", "n1")
    plain = site.cluster.submit("echo ran", "-w", "n1")
    assert ours.wait() == 1 and "/tmp/site/slurm-vllm is missing on this host" in ours.output()
    assert (plain.wait(), plain.output()) == (0, "ran\n")


def test_a_sound_node_shows_no_trace_of_the_tripwires(site):
    cluster = site.cluster
    names = ("SLURM_EXPORT_ENV", "A", "B", "HOME", "BASH_ENV", "LD_AUDIT")
    show = " ".join(f"${{{name}-unset}}" for name in names)
    script = cluster.write("show.sh", f"#!/bin/bash\necho {show}\n/usr/bin/srun /usr/bin/env\n")
    env = {"A": "1", "BASH_ENV": "/dev/null"}
    # Slurm reads no further than an empty entry.
    cluster.write("variables", "B=2\0BASH_ENV=/dev/zero\0BASH_ENV=/dev/null\0\0A=3\0")
    lists = ("ALL", "NONE", "NIL", "A,BASH_ENV", "ALL,A=2")
    exports = [[f"--export={each}"] for each in lists]
    exports += [[FROM_FILE, f"--export={each}"] for each in ("ALL", "NONE", "NIL")]
    pairs = [
        [cluster.sbatch(*export, *options, script, env=env) for options in ([], ["--vllm-tp=1"])]
        for export in exports
    ]
    # Slurm 26.05 drops the file of a plain job that does not say ALL, so that one is the model.
    pairs.append([pairs[-3][0], cluster.sbatch(FROM_FILE, "--vllm-tp=1", script, env=env)])
    for plain, ours in pairs:
        assert (plain.wait(), ours.wait()) == (0, 0)
        assert ours.output().splitlines()[0] == plain.output().splitlines()[0]
        assert "not-loaded" not in ours.output() and "not loaded" not in ours.output()


def test_root_gets_only_the_hooks_that_the_trust_page_lists(site):
    image = site.file("n1", "spank_vllm.so").read_bytes()
    exported = set(re.findall(rb"(?<=\0)slurm_spank_([a-z_]+)(?=\0)", image))
    assert exported == {b"init", b"init_post_opt", b"local_user_init", b"task_init"}


ODD_VALUES = [
    *("", " ", "0", "-1", "1.5", "9" * 30, "4294967297", "auto", "(null)", "a\nb", "\x1b[2J"),
    *("%s%s%s%n", "'", '"', "\\", "$(touch ran)", "`touch ran`", "; touch ran", "../" * 50),
    *("n[0-99999999]", "[" * 500, "é\udcff\udcfe", "--help", "A" * 16_385, "9" * 100_000),
]


def mixed_job(chance, options):
    """A kind of job, and its command. Nothing in it can name a model, a program or a host."""
    name, value = chance.choice(options), chance.choice(ODD_VALUES)
    odd = f"--vllm-{name}={value}"
    carrier = f"_SLURM_SPANK_OPTION_vllm_vllm_{name.replace('-', '_')}={value}"
    private = chance.choice(["OPTIONS", "TABLE", "SCRIPT_SHAPE", "STEP", "WRAPPED", "SIZED"])
    batch = ["sbatch", "--wrap=true"]
    kinds = {
        "plain batch": batch,
        "plain step": ["srun", "-N2", "true"],
        "plain heterogeneous": ["sbatch", "-n1", ":", "-n1", "--wrap=true"],
        "good batch": [*batch, f"--vllm-instances={chance.randint(1, 12)}"],
        "good step": ["srun", "--vllm-instances=2", "-n2", "true"],
        "odd batch": [*batch, odd],
        "odd step": ["srun", odd, "true"],
        "refused heterogeneous": ["sbatch", "--vllm-tp=2", ":", "--vllm-tp=2", "--wrap=true"],
        # As from slurmrestd, where no plugin checks a value before slurmstepd reads it as root.
        "unchecked option": [*batch, f"--export=ALL,{carrier}"],
        "unchecked variable": ["srun", f"--export=ALL,SLURM_VLLM_{private}={value}", "true"],
    }
    kind = chance.choice(list(kinds))
    return kind, kinds[kind]


def daemons(cluster):
    """For each slurmd and the controller: its id, KiB, open files, and if it holds the plugin."""
    found = {}
    for each in cluster.sandbox.processes():
        if re.match(r"slurm(ctl)?d\b", each.command) and each.parent == 1:
            memory = re.search(r"RssAnon:\s*(\d+)", (each.folder / "status").read_text())
            files, maps = os.listdir(each.folder / "fd"), (each.folder / "maps").read_text()
            found[each.host] = (each.pid, int(memory[1]), len(files), "spank_vllm" in maps)
    return found


@pytest.mark.timeout(300 + 3 * JOBS)
def test_mixed_jobs_crash_nothing_and_drain_no_node(cluster):
    chance = random.Random(1)
    options = re.findall(r"--vllm-([a-z-]+)=", cluster.run("sbatch", "--help").stdout)
    assert {"tp", "model", "log-dir"} < set(options)
    cluster.env["PATH"] = cluster.sandbox.env["PATH"]  # no vllm, so a managed service fails at once
    outcomes = Counter()

    def run(count):
        jobs = [mixed_job(chance, options) for _ in range(count)]
        with ThreadPoolExecutor(4) as pool:
            ends = pool.map(lambda job: cluster.run(*job[1], check=False, timeout=280), jobs)
            for (kind, command), end in zip(jobs, ends, strict=True):
                context = f"{str(command)[:300]}: {end.stderr[:1000]}"
                assert end.returncode in (0, 1), context
                assert not re.search("panicked|unexpectedly|Segmentation", end.stderr), context
                if kind.startswith(("plain", "good", "refused")):
                    assert end.returncode == kind.startswith("refused"), context
                outcomes[kind, end.returncode] += 1
        wait_until(lambda: not cluster.slurm("squeue", "-h"), "an empty queue", 60 + count)
        return daemons(cluster)

    def ended():
        columns = "JobID:20,State:20,exit_code:20"
        return set(cluster.slurm("squeue", "-h", "-t", "all", "-O", columns).splitlines())

    # Slurm still remembers the jobs of the tests that used this cluster before.
    earlier = ended()
    started, at_start = time.monotonic(), daemons(cluster)
    assert set(at_start) == set(cluster.sandbox.hosts)
    warm, after = run(JOBS // 2), run(JOBS - JOBS // 2)
    print(f"{JOBS} jobs in {time.monotonic() - started:.0f} s: {sorted(outcomes.items())}")
    print(
        f"(pid, KiB, files, plugin) at the start: {at_start}\nhalfway: {warm}\nat the end: {after}"
    )
    assert [each[0] for each in after.values()] == [each[0] for each in at_start.values()]
    # A slurmd that has never loaded the plugin grows by up to 2.4 MiB over 1,000 of these jobs.
    for node in cluster.nodes:
        assert after[node][1] <= at_start[node][1] + 4096
        assert after[node][2] <= at_start[node][2] + 4

    # ABRT or SEGV, as a wait status or, in later releases, as STATUS:SIGNAL.
    assert not [job for job in ended() - earlier if re.search(r"NODE_FAIL|[ :](6|11) *$", job)]
    for file in [*cluster.work.glob("*.out"), *cluster.sandbox.folder.glob("log/*.log")]:
        said = file.read_text(errors="replace")
        assert not re.search("panicked|unexpectedly|Segmentation|to DRAIN", said), file
    assert not list(cluster.work.rglob("ran"))
    assert outcomes["unchecked option", 0] and outcomes["odd batch", 1]
    assert cluster.run("srun", "-N4", "hostname").stdout.count("\n") == 4
