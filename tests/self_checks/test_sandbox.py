"""The sandbox and the harness themselves, with plain Slurm jobs and none of the product."""

import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from harness import Leftovers, Nodes, Refused, Sandbox, Spec, wait_until, without_step_handovers
from harness.paths import ROOT
from harness.sandbox import PATH, SCRIPT

WEB_SERVER = "python3 -u -m http.server 8000"


@pytest.fixture
def make_plain(make_cluster):
    return partial(make_cluster, product=False, engine=False)


@pytest.fixture
def plain(make_plain):
    return make_plain()


def test_a_job_runs_as_alice_with_its_arguments_and_status(plain):
    job = plain.submit(
        """
        #SBATCH --gres=gpu:2
        echo "$(id -un) $1 $GREETING $CUDA_VISIBLE_DEVICES"
        srun hostname
        touch "$HOME/file" && exit 7
        """,
        "--nodes=2",
        args=("a b",),
        env={"GREETING": "hello"},
    )
    assert job.wait() == 7
    first, *hosts = job.output().splitlines()
    assert first == "alice a b hello 0,1"
    assert sorted(hosts) == job.nodes == ["n1", "n2"]
    assert (job.state, job["NumNodes"]) == ("FAILED", "2")


def test_a_refusal_carries_sbatchs_words(plain):
    with pytest.raises(Refused, match="not available"):
        plain.submit("true", "--gres=gpu:9")


def test_waiting_for_output_ends_with_the_job(plain):
    job = plain.submit("echo task $SLURM_ARRAY_TASK_ID; exit $SLURM_ARRAY_TASK_ID", "--array=0-2")
    with pytest.raises(AssertionError, match="with no 'never'"):
        job.wait_for_output("never")
    assert job.wait() == 2
    assert job.output() == "task 0\ntask 1\ntask 2\n"


def test_users_exist_only_inside_and_have_private_homes(plain):
    entry = plain.run("getent", "passwd", "alice").stdout
    assert entry not in Path("/etc/passwd").read_text()
    assert "denied" in plain.run("ls", entry.split(":")[5], user="bob", check=False).stderr


def test_there_is_no_route_out(plain):
    routes = plain.run("ip", "-o", "route", host="n1").stdout.splitlines()
    assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]


@pytest.mark.parametrize("shared", [False, True])
def test_tmp_belongs_to_a_host_unless_shared(make_plain, shared):
    cluster = make_plain(shared_tmp=shared)
    cluster.allow_in_tmp("staged")
    cluster.run("srun", "--nodelist=n1", "touch", "/tmp/staged")
    assert cluster.run("ls", "/tmp", host="n1").stdout == "staged\n"
    assert cluster.run("ls", "/tmp", host="n2").stdout == ("staged\n" if shared else "")


def test_mixed_nodes_settings_and_a_second_network(make_plain):
    cluster = make_plain(
        Nodes(gpus=1, type="h100", cpus=4, mem=8000, features="a,b", partitions="gpu,big"),
        Nodes(gpus=0, partitions="cpu"),
        conf=["KillWait=7", "PartitionName=big MaxTime=5"],
        second_net=True,
    )
    assert cluster.slurm("sinfo", "-h", "-o", "%P %N %G %c %m %f %l").splitlines() == [
        "gpu* n1 gpu:h100:1 4 8000 a,b infinite",
        "big n1 gpu:h100:1 4 8000 a,b 5:00",
        "cpu n2 (null) 16 64000 (null) infinite",
    ]
    assert "= 7 sec" in cluster.slurm("scontrol", "show", "config").split("KillWait")[1][:30]
    job = cluster.submit(WEB_SERVER)
    job.wait_for_output("Serving")
    assert cluster.http(f"http://{cluster.address('n1', 'ib0')}:8000/", host="n2").status == 200
    job.cancel()


def test_shards_and_a_resource_that_is_only_counted(make_plain):
    cluster = make_plain(Nodes(gpus=2, gres="shard:8,nic:2"), Nodes(gpus=0, gres="nic:1"))
    shown = cluster.run("srun", "--gres=shard:3", "printenv", "CUDA_VISIBLE_DEVICES")
    assert shown.stdout == "0\n"
    assert cluster.run("srun", "--gres=gpu:1,nic:2", "hostname").stdout == "n1\n"
    assert cluster.run("srun", "-wn2", "--gres=nic:1", "hostname").stdout == "n2\n"
    with pytest.raises(Refused):
        cluster.submit("true", "--gres=nic:3")


@pytest.mark.parametrize("noexec", [False, True])
def test_programs_in_tmp_run_unless_it_is_noexec(make_plain, noexec):
    cluster = make_plain(noexec_tmp=noexec)
    cluster.allow_in_tmp("true")
    job = cluster.submit("cp /bin/true /tmp && /tmp/true")
    assert job.wait() == (126 if noexec else 0)


@pytest.mark.parametrize(
    ("fault", "mend", "message"),
    [("pause", "resume", "timed out"), ("stop", "start", "Unable to contact")],
)
def test_a_job_outlives_a_fault_of_the_controller(make_plain, fault, mend, message):
    cluster = make_plain(Nodes(1), conf=["MessageTimeout=2"])
    cluster.run("mkfifo", "go")
    job = cluster.submit("echo started; read -r <go; srun echo done")
    job.wait_for_output("started")
    getattr(cluster, f"{fault}_controller")()
    assert message in cluster.run("squeue", check=False).stderr
    getattr(cluster, f"{mend}_controller")()
    cluster.run("tee", "go", input="\n")
    assert (job.wait(), job.output()) == (0, "started\ndone\n")


def test_a_delayed_step_shows_in_the_output(plain):
    plain.run("mkfifo", "held", "go")
    script = """
        srun sh -c 'echo first; echo >held; read -r line <go' &
        read -r <held
        srun echo second
        """
    job = plain.submit(script)

    def is_waiting():
        # srun says nothing until the wait is over, but it opens a port to be woken at.
        sockets = plain.run("ss", "-Hltnp", host="n1").stdout
        return any(f"pid={each.pid}," in sockets for each in job.processes("^srun echo"))

    wait_until(is_waiting, "the second step to wait")
    plain.run("tee", "go", input="\n")
    assert job.wait() == 0
    assert "step creation temporarily disabled" in job.output()
    assert without_step_handovers(job.output(), after="another") == job.output()
    assert without_step_handovers(job.output(), after="first") == "first\nsecond\n"


def test_sixteen_nodes(make_plain):
    cluster = make_plain(Nodes(16, gpus=4))
    done = cluster.run("srun", "-N16", "--gres=gpu:4", "printenv", "CUDA_VISIBLE_DEVICES")
    assert done.stdout.split() == ["0,1,2,3"] * 16


def test_each_host_has_its_own_ports_and_can_be_cut_off(plain):
    plain.write("page", "text")
    job = plain.submit(WEB_SERVER, "--nodelist=n2")
    job.wait_for_output("Serving")
    assert plain.http("http://n2:8000/page").text == "text"
    with pytest.raises(ConnectionRefusedError):
        plain.http("http://localhost:8000/page", host="n1")
    plain.cut("n2")
    with pytest.raises(TimeoutError):
        plain.http("http://n2:8000/page", timeout=0.2)
    assert plain.http("http://localhost:8000/page", host="n2").status == 200
    plain.heal("n2")
    assert plain.http("http://n2:8000/page").status == 200
    job.cancel()


def test_killing_a_node_ends_its_processes_alone(plain):
    job = plain.submit("srun sleep 600", "--nodes=2", "--no-requeue")
    wait_until(lambda: len(job.processes("^[^ ]*sleep")) == 2, "both tasks")
    plain.kill("n2")
    assert [each.host for each in job.processes("^[^ ]*sleep")] == ["n1"]
    plain.revive("n2")
    job.wait_for_state("NODE_FAIL")
    assert plain.run("srun", "--nodelist=n2", "hostname").stdout == "n2\n"


def test_signals_reach_one_job_only(plain):
    first, second = (plain.submit("exec sleep 600", "--nodelist=n1") for _ in range(2))
    wait_until(lambda: len(plain.processes("^sleep 600")) == 2, "both jobs")
    first.signal("sleep", signal.SIGKILL)
    assert first.wait() == 128 + signal.SIGKILL
    assert len(second.processes("sleep")) == 1
    second.cancel()


def test_pkill_in_a_script_stays_in_its_job_and_node(plain):
    other = plain.submit("exec sleep 600", "--nodelist=n1")
    job = plain.submit(
        """
        sleep 600 &
        mine=$!
        srun -N1 -n1 -w n2 sleep 600 &
        read -r <go
        pkill -9 -f '^[^ ]*sleep 600'
        wait $mine
        echo "status $?"
        wait
        """,
        "--nodelist=n1,n2",
        "--hold",
    )
    plain.run("mkfifo", "go")
    plain.slurm("scontrol", "release", str(job.id))
    wait_until(lambda: len(plain.processes("^[^ ]*sleep 600")) == 3, "three sleepers")
    plain.run("tee", "go", input="\n")
    job.wait_for_output("^status 137")
    left = {(each.job, each.host) for each in plain.processes("^[^ ]*sleep 600")}
    assert left == {(other.id, "n1"), (job.id, "n2")}
    other.cancel()
    job.cancel()


def test_the_check_finds_each_kind_of_leftover(plain):
    held = plain.submit("true", "--hold")
    plain.run("sh", "-c", "touch /tmp/litter; setsid sleep 600 >/dev/null 2>&1 &", host="n3")
    wait_until(lambda: plain.processes("^sleep"), "the orphan")
    plain.slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    with pytest.raises(Leftovers) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "patience", 0)
        plain.assert_clean()
    assert str(caught.value).splitlines()[1:] == [
        f"  job {held.id} is PENDING",
        "  process on n3: sleep 600",
        "  file on n3: /tmp/litter",
        "  n2 is drained: test",
    ]
    held.cancel()
    plain.processes("^sleep")[0].signal()
    (plain.tmp("n3") / "litter").unlink()
    plain.slurm("scontrol", "update", "NodeName=n2", "State=RESUME")


@pytest.mark.xfail(raises=Leftovers, strict=True, reason="shows that the check runs by itself")
def test_a_leftover_fails_the_test(plain):
    plain.patience = 0
    plain.run("touch", "/tmp/litter", host="n1")


def test_down_leaves_nothing():
    with Sandbox(Spec([Nodes(1)], product=False)) as sandbox:
        init = Path("/proc", (sandbox.folder / "init.pid").read_text().strip())
        assert any("slurmd" in each.command for each in sandbox.processes())
    wait_until(lambda: not init.exists(), "the first process to go")
    assert not sandbox.folder.exists()


def test_cgroups_are_refused_outside_the_guest(plain):
    # With the cgroups hidden, even a broken check could not get as far as changing them.
    hidden = 'mount -t tmpfs none /sys/fs/cgroup && exec "$0" up --cgroups'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", hidden, SCRIPT],
        env={"PATH": PATH, "SANDBOX": str(plain.work / "refused")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "run it inside tests/sandbox/guest" in done.stderr
    assert not (plain.work / "refused").exists()


def test_the_guests_tests_are_deselected_outside_it():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/cgroups"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert " deselected)" in done.stdout


def test_the_stand_in_records_its_start_and_obeys_faults(plain, standin):
    plain.activate(standin("0.11.0"))
    plain.set_faults("exit-at-start@n1")
    script = "vllm --version; exec vllm serve model --port 8001"
    broken, sound = (plain.submit(script, "--gres=gpu:1", "-w", node) for node in ("n1", "n2"))
    assert broken.wait() != 0
    sound.wait_for_output("(?s)^0.11.0$.*startup complete")
    assert plain.http("http://n2:8001/health").status == 200
    started = [(each["host"], each["argv"][-1]) for each in plain.records()]
    assert started == [("n1", "8001"), ("n2", "8001")]
    sound.cancel()


def test_apptainer_runs_the_images_own_engine(plain, apptainer):
    plain.activate(apptainer.prefix)
    command = ("apptainer", "exec", "--cleanenv", apptainer.image, "vllm", "--version")
    assert plain.run("srun", *command).stdout.startswith("0.")
    assert not Path("/opt/engine").exists()
