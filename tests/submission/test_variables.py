"""The variables of each task."""

from pathlib import Path

import pytest

from harness import Nodes, without_step_handovers

SHOWN = {
    "node": "SLURMD_NODENAME",
    "size": "DP_SIZE",
    "size_local": "DP_SIZE_LOCAL",
    "start": "DP_START_RANK",
    "rank": "DP_RANK",
    "rank_local": "DP_RANK_LOCAL",
    "gpus": "SLURM_VLLM_GPUS",
    "role": "SLURM_VLLM_ROLE",
    "head": "HEAD_NODE_IP",
    "ray": "RAY_HEAD_NODE_IP",
    "rpc": "SLURM_VLLM_RPC_PORT",
    "tp": "SLURM_VLLM_TP",
    "pp": "SLURM_VLLM_PP",
}
RANKS = "node size size_local start rank rank_local gpus"
ALL = "0,1,2,3,4,5,6,7"
HEADLINE = ("--vllm-tp=2", "--vllm-instances=8")
BY_NODE = [f"n1 8 4 0 0 0 {ALL}", f"n2 8 4 4 4 0 {ALL}"]
BY_INSTANCE = [
    f"n{rank // 4 + 1} 8 4 {rank // 4 * 4} {rank} {rank % 4} {rank % 4 * 2},{rank % 4 * 2 + 1}"
    for rank in range(8)
]
UNEVEN = (Nodes(1, gpus=8), Nodes(1, gpus=2), Nodes(1, gpus=4))


def add_show(cluster):
    """`./show LABEL` prints a task's variables on one line."""
    values = " ".join(f"{key}=${name}" for key, name in SHOWN.items())
    cluster.write("show", f'#!/bin/sh\necho "task ${{1:--}} ${{SLURM_PROCID:-0}} {values}"\n')
    return cluster


@pytest.fixture
def cluster(cluster):
    return add_show(cluster)


def tasks(output, keys=RANKS, label="-"):
    """The values of `keys` for each task, in the order of the tasks."""
    rows = [line.split()[2:] for line in output.splitlines() if line.startswith(f"task {label} ")]
    rows.sort(key=lambda row: int(row[0]))
    values = [dict(word.split("=") for word in row[1:]) for row in rows]
    return [" ".join(each[key] for key in keys.split()) for each in values]


def srun(cluster, *options):
    return cluster.run("srun", *options, "./show").stdout


def test_one_task_a_node(cluster):
    output = srun(cluster, *HEADLINE)
    assert tasks(output) == BY_NODE
    assert tasks(output, "role tp pp head") == ["head 2 1 10.77.0.1", "worker 2 1 10.77.0.1"]
    (ports,) = set(tasks(output, "ray rpc"))
    address, ray_port, rpc_port = ports.replace(":", " ").split()
    assert address == "10.77.0.1" and 1024 <= int(ray_port) != int(rpc_port) < 32768


def test_one_task_an_instance(cluster):
    assert tasks(srun(cluster, *HEADLINE, "-n8")) == BY_INSTANCE
    assert tasks(srun(cluster, *HEADLINE, "-n8", "--gpus-per-task=2")) == BY_INSTANCE
    cyclic = srun(cluster, *HEADLINE, "-n8", "--distribution=cyclic")
    assert sorted(tasks(cyclic)) == BY_INSTANCE
    assert tasks(cyclic, "role") == ["head"] + ["worker"] * 7


def test_one_task_a_gpu(cluster):
    expected = [f"n{gpu // 8 + 1} {gpu // 2} {gpu % 8 // 2} {gpu % 8}" for gpu in range(16)]
    for options in (["-n16"], ["-n16", "--gpus-per-task=1"], ["--ntasks-per-gpu=1"]):
        output = srun(cluster, *HEADLINE, *options)
        assert tasks(output, "node rank rank_local gpus") == expected, options


def test_a_total_that_does_not_fill_the_nodes(cluster):
    options = ["--vllm-tp=2", "--vllm-instances=5"]
    assert tasks(srun(cluster, *options)) == ["n1 5 3 0 0 0 0,1,2,3,4,5", "n2 5 2 3 3 0 0,1,2,3"]
    assert tasks(srun(cluster, *options, "-n5"), "rank") == list("01234")


def test_uneven_nodes(make_cluster):
    cluster = add_show(make_cluster(*UNEVEN))
    options = ["--vllm-tp=2", "--vllm-instances=7", "-N3", "--gpus=14"]
    job = cluster.submit("./show batch; srun -N3 -n3 ./show", *options)
    assert job.wait() == 0
    expected = ["n1 7 4 0 0", "n2 7 1 4 4", "n3 7 2 5 5"]
    assert tasks(job.output(), "node size size_local start rank") == expected
    assert tasks(job.output(), label="batch") == [f"n1 7 4 0 0 0 {ALL}"]
    by_instance = srun(cluster, *options[:3], "-n7", "--gpus-per-task=2")
    assert tasks(by_instance, "node rank gpus") == [
        *(f"n1 {rank} {rank * 2},{rank * 2 + 1}" for rank in range(4)),
        *("n2 4 0,1", "n3 5 0,1", "n3 6 2,3"),
    ]


def test_the_head_is_the_first_node_with_room_for_an_instance(make_cluster):
    cluster = add_show(make_cluster(*UNEVEN))
    output = srun(cluster, "--vllm-tp=4", "-N2", "-wn2,n3", "--gpus=6")
    assert tasks(output, "node role head") == ["n2 idle 10.77.0.3", "n3 head 10.77.0.3"]


def test_instances_that_span_nodes(cluster):
    output = srun(cluster, "--vllm-tp=8", "--vllm-pp=2", "--vllm-instances=2")
    assert tasks(output) == [f"n{n + 1} 2 1 {n // 2} {n // 2} 0 {ALL}" for n in range(4)]
    assert tasks(output, "role tp pp") == ["head 8 2"] + ["worker 8 2"] * 3


def test_auto_counts_what_fits_and_nodes_leaves_the_rest_idle(cluster):
    options = ["-N3", "--gres=gpu:5", "--vllm-tp=2", "--vllm-instances=auto", "--vllm-nodes=1-2"]
    assert tasks(srun(cluster, *options), "role size size_local head") == [
        "idle 4 0 10.77.0.2",
        "head 4 2 10.77.0.2",
        "worker 4 2 10.77.0.2",
    ]


def test_iface_chooses_the_network(make_cluster):
    cluster = add_show(make_cluster(second_net=True))
    script = "./show batch; srun -N2 ./show; srun -N2 --vllm-iface=eth0 ./show typed"
    job = cluster.submit(script, *HEADLINE, "--vllm-iface=ib0")
    assert job.wait() == 0
    assert tasks(job.output(), "head", "batch") + tasks(job.output(), "head") == ["10.78.0.1"] * 3
    assert tasks(job.output(), "head", "typed") == ["10.77.0.1"] * 2
    assert tasks(srun(cluster, *HEADLINE), "head") == ["10.77.0.1"] * 2
    assert tasks(srun(cluster, *HEADLINE, "--vllm-iface=10.78.0.0/16"), "head") == ["10.78.0.1"] * 2
    wrong = cluster.run("srun", *HEADLINE, "--vllm-iface=ib7", "./show", check=False)
    assert wrong.returncode != 0 and wrong.stdout == ""
    assert "no address on ib7" in wrong.stderr and "ib0 (10.78.0.1)" in wrong.stderr


STEPS = """
    srun -N2 ./show node
    srun -N2 -n8 ./show instance
    srun -N1 -n1 -w n2 ./show second
    srun -N2 --vllm-tp=4 --vllm-instances=4 ./show typed
    srun -N1 -n1 -w n2 --vllm-instances=2 ./show narrowed
    srun -N2 --export=NONE ./show bare
    srun -N2 --vllm-instances=9 ./show refused || echo "status $?"
    srun -N2 /usr/bin/env | grep -E '^(VLLM_|LD_PRELOAD|BASH_ENV|PYTHONPATH)' || echo "no others"
"""


@pytest.mark.parametrize("way", ["sbatch", "sbatch --export=NONE", "salloc"])
def test_steps_inherit_the_options_and_may_type_their_own(cluster, way):
    script = cluster.write("steps.sh", f"#!/bin/bash\nexec 2>&1\n./show script\n{STEPS}")
    if way == "salloc":
        output = cluster.run("salloc", *HEADLINE, script).stdout
    else:
        job = cluster.sbatch(*way.split()[1:], *HEADLINE, script)
        assert job.wait() == 0
        output = job.output()
        assert tasks(output, label="script") == BY_NODE[:1]
    assert tasks(output, label="node") == tasks(output, label="bare") == BY_NODE
    assert tasks(output, label="instance") == BY_INSTANCE
    assert tasks(output, label="second") == BY_NODE[1:]
    assert tasks(output, label="typed") == [f"n1 4 2 0 0 0 {ALL}", f"n2 4 2 2 2 0 {ALL}"]
    assert tasks(output, f"{RANKS} head", "narrowed") == ["n2 2 2 0 0 0 0,1,2,3 10.77.0.2"]
    assert len({*tasks(output, "ray rpc", "node"), *tasks(output, "ray rpc", "second")}) == 1
    assert tasks(output, label="refused") == []
    assert "status 1\nno others\n" in without_step_handovers(output, after="status 1")
    assert output.count("a step cannot grow its job") == 1


def test_a_step_of_an_array_element_finds_its_own_nodes(cluster):
    job = cluster.submit(f"{cluster.srun} --vllm-tp=2 ./show", "--array=3,5", "--gres=gpu:2")
    assert job.wait() == 0
    assert tasks(job.output(), "size rank role") == ["1 0 head"] * 2


def test_a_step_of_an_ordinary_job_has_options_for_itself_alone(cluster):
    script = f"{cluster.srun} {' '.join(HEADLINE)} ./show; srun ./show after"
    job = cluster.submit(script, "-N2", "--gres=gpu:8")
    assert job.wait() == 0
    assert tasks(job.output()) == BY_NODE
    assert tasks(job.output(), "size", "after") == ["", ""]


def test_srun_with_no_exported_variables(cluster):
    assert tasks(srun(cluster, *HEADLINE, "--export=NONE")) == BY_NODE


def test_multi_prog(cluster):
    cluster.write("two.conf", "0 ./show first\n1 ./show second\n")
    output = cluster.run("srun", *HEADLINE, "--multi-prog", "two.conf").stdout
    assert tasks(output, label="first") + tasks(output, label="second") == BY_NODE
    cluster.write("one.conf", "0 ./show alone\n")
    output = cluster.run("srun", "--vllm-tp=2", "--multi-prog", "one.conf").stdout
    assert tasks(output, label="alone") == ["n1 1 1 0 0 0 0,1"]


@pytest.mark.parametrize("hosts", ["n[1-4]", "n3,n1,n4", "n[4,2]"])
def test_nodes_are_ranked_in_the_order_that_scontrol_lists_them(cluster, hosts):
    count = len(cluster.slurm("scontrol", "show", "hostnames", hosts).split())
    script = f"scontrol show hostnames; srun -N{count} ./show"
    job = cluster.submit(script, "-w", hosts, "--gres=gpu:1", f"--vllm-instances={count}")
    assert job.wait() == 0
    listed = job.output().split()[:count]
    assert tasks(job.output(), "node rank") == [f"{node} {at}" for at, node in enumerate(listed)]


def test_scontrol_agrees_with_the_host_lists_that_the_expander_is_tested_on(cluster):
    """plan/tests/slurm.rs holds our expander to the same file."""
    lines = (Path(__file__).parent / "hostlists.txt").read_text().splitlines()
    assert lines
    for pattern, *hosts in map(str.split, lines):
        assert cluster.slurm("scontrol", "show", "hostnames", pattern).split() == hosts
