"""`slurm-vllm doctor` finds each way in which an installation breaks, and says how to mend it."""

import os

import pytest

from sites.installed import LINE, Installed

pytestmark = pytest.mark.needs_plugin("doctor checks its installation")


@pytest.fixture
def site(make_cluster):
    return Installed(make_cluster)


def only_fault(site, *options):
    status, faults = site.doctor(*options)
    assert status == 1
    (fault,) = faults
    return f"{fault['host']}: {fault['check']}: {fault['found']}. {fault['fix']}"


def test_a_sound_installation_passes_on_every_node(site):
    site.settings('iface = "ib0"')
    report = site.cluster.run("slurm-vllm", "doctor", "--nodes").stdout
    for check in ("slurm", "plugin", "agent", "settings"):
        assert f"ok      login: {check}: " in report
    for number in (1, 2, 3):
        assert f"ok      n{number}: network: 10.78.0.{number} reaches 2 other nodes" in report
    assert report.endswith("0 faults found\n") and "warning" not in report


def test_it_runs_on_one_node_and_inside_an_allocation(site):
    assert site.doctor("--nodes=n2") == (0, [])
    report = site.cluster.run("salloc", "-w", "n[2-3]", "slurm-vllm", "doctor", "--nodes").stdout
    assert "n3: network: 10.77.0.3 reaches 1 other node" in report and "n1:" not in report


def test_a_health_check_needs_no_controller_and_no_environment(site):
    site.cluster.cut("login")
    command = ("env", "-i", site.cluster.bin / "slurm-vllm", "doctor")
    assert site.cluster.run(*command, host="n1", user="root", check=False).returncode == 0
    site.break_plugin("n1", "missing")
    assert site.cluster.run(*command, host="n1", user="root", check=False).returncode == 1


def test_faults_of_the_plugstack_line(site):
    site.plugstack.write_text(f"#{LINE}\n")
    assert "not activated" in only_fault(site)
    site.plugstack.write_text(f"{LINE} agnet=/x\n")
    assert "'agnet=/x'" in only_fault(site)
    site.plugstack.write_text(f"{LINE}\n{LINE}\n")
    assert "and then again" in only_fault(site)

    included = site.cluster.write("plugstack.d/10-vllm.conf", LINE.replace("optional", "required"))
    site.plugstack.write_text(f"include {included.parent}/*.conf\n")
    status, (warning,) = site.doctor()
    assert (status, warning["fix"]) == (0, f"write `optional` in {included}")


def test_faults_of_the_files(site):
    site.settings('\nsizeing = "check"')
    assert "site.toml: line 3: unknown field `sizeing`" in only_fault(site)
    site.settings('tmp_dir = "/nowhere"')
    assert "cannot create /nowhere" in only_fault(site)
    site.settings('scratch_dir = "/usr"\niface = "ib7"')
    status, warnings = site.doctor()
    assert status == 0 and "/usr" in warnings[0]["found"] and "iface" in warnings[1]["found"]
    site.settings("")

    agent = site.file("login", "slurm-vllm")
    agent.unlink()
    assert "agent: cannot run /tmp/site/slurm-vllm" in only_fault(site)
    agent.symlink_to(site.cluster.write("old", "#!/bin/sh\necho slurm-vllm 0.0.1"))
    assert "says 'slurm-vllm 0.0.1'" in only_fault(site)


def test_a_plugin_that_a_user_could_replace_is_a_fault(site):
    plugin = site.file("login", "spank_vllm.so")
    image = plugin.read_bytes()
    plugin.unlink()
    plugin.write_bytes(image)
    os.chown(plugin.parent, 61001, 61001)
    assert "a user can change /tmp/site." in only_fault(site)


def test_each_broken_node_is_named(site):
    site.break_plugin("n1", "another release")
    site.file("n2", "slurm-vllm").unlink()
    site.settings('sizing = "check"', "n3")
    status, faults = site.doctor("--nodes")
    assert status == 1
    assert [(each["host"], each["check"], each["result"]) for each in faults] == [
        ("n1", "plugin", "failed"),
        ("n2", "agent", "failed"),
        ("n3", "settings", "warning"),
    ]
    assert "21.08" in faults[0]["found"] and "built for Slurm" in faults[0]["fix"]


def test_a_node_whose_stepd_does_not_load_the_plugin_is_named(site):
    # Its commands are made to show the options, so that only the step can tell.
    help_text = site.cluster.write("help", site.cluster.run("srun", "--help").stdout)
    script = f'#!/bin/sh\n[ "$1" = --help ] && exec cat {help_text}\nexec /usr/bin/srun "$@"'
    site.cluster.activate(site.cluster.write("fake/bin/srun", script).parents[1])
    site.break_plugin("n2", "another release")
    assert "n2: plugin: slurmstepd did not load it" in only_fault(site, "--nodes=n[1-2]")


def test_a_broken_network_is_named(site):
    site.settings('iface = "ib0"')
    route = ("unreachable", "10.78.0.3/32")
    site.cluster.run("ip", "route", "add", *route, host="n1", user="root")
    site.cluster.disturbed = True
    status, faults = site.doctor("--nodes=n[1-3]")
    assert status == 1 and {each["host"] for each in faults} == {"n1", "n3"}
    assert "cannot reach n3 at 10.78.0.3:" in faults[0]["found"] and "iface" in faults[0]["fix"]


def test_nodes_that_cannot_be_checked_are_not_passed_over(site):
    assert "the job did not run" in only_fault(site, "--nodes=n9")
    assert "cpu has no free node" in only_fault(site, "--nodes", "--partition=cpu")
    site.settings("[partitions.gpus]\ngpus = 4")
    busy = site.cluster.submit("sleep 600", "--exclusive", "-w", "n3")
    busy.wait_for_state("RUNNING")
    status, warnings = site.doctor("--nodes")
    busy.cancel()
    found = [each["found"] for each in warnings]
    assert (status, found) == (0, ["Slurm has no partition 'gpus'", "not checked: n3 (alloc)"])
