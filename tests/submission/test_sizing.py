"""Sizing at submission, on real Slurm."""

import os
import random
import re

import pytest

from harness import Nodes, Refused, wait_until

HEADLINE = ("--vllm-tp=2", "--vllm-instances=8")
TYPED = (Nodes(4, type="h100"),)
MIXED = (
    Nodes(2, gpus=8, type="h100", features="fast"),
    Nodes(4, gpus=4, type="a100", cpus=8, mem=16000),
    Nodes(1, gpus=0, partitions="gpu,cpu"),
)
HOLDINGS = "scontrol -d show job $SLURM_JOB_ID | grep CPU_IDs"
SPELLINGS = {
    "none": "--nodes=1 --ntasks=1",
    "gres": "--nodes=1 --ntasks=1 --gres=gpu:h100:2",
    "gpus": "--nodes=1 --ntasks=1 --gpus=h100:2",
    "gpus-alone": "--gpus=4",
    "gpus-per-task": "--nodes=1 --ntasks=1 --gpus-per-task=2",
    "gpus-per-node": "--nodes=1 --ntasks=1 --gpus-per-node=h100:2",
    "ntasks-per-gpu": "--nodes=1 --gres=gpu:4 --ntasks-per-gpu=1",
    "ntasks-and-per-gpu": "--ntasks=4 --ntasks-per-gpu=1",
    "exclusive": "--nodes=1 --ntasks=1 --exclusive",
    "several-tasks": "--nodes=1 --ntasks=2 --cpus-per-task=2 --gpus-per-task=2",
    "cpus-alone": "--cpus-per-task=2 --gres=gpu:4",
    "two-nodes": "--nodes=2 --ntasks-per-node=2 --gres=gpu:4",
}


def script(lines, body=HOLDINGS):
    return "".join(f"#SBATCH {option}\n" for option in lines.split()) + body


def holdings(output):
    """The GPUs, CPUs and megabytes of each node, from the output of HOLDINGS."""

    def size(ranges):
        ends = (each.split("-") for each in ranges.split(","))
        return sum(int(each[-1]) - int(each[0]) + 1 for each in ends)

    found = []
    for nodes, cpus, memory, gres in re.findall(
        r"Nodes=n\[?([\d,-]+)\]? CPU_IDs=(\S+) Mem=(\d+) GRES=(\S*)", output
    ):
        gpus = sum(map(int, re.findall(r"(\d+)\(IDX", gres)))
        found += [(gpus, size(cpus), int(memory))] * size(nodes)
    return found


def granted(cluster, lines, *options):
    job = cluster.submit(script(lines), *options)
    assert job.wait() == 0
    return holdings(job.output())


def asked(cluster, lines, body, *options, **more):
    """The nodes and the GPUs a node that Slurm was asked for, and what sbatch said."""
    job = cluster.submit(script(lines, body), "--hold", *options, **more)
    fields = job.fields()
    job.cancel()
    gpus = re.search(r"gpu[:=](\d+)", fields.get("TresPerNode", ""))
    return int(fields["NumNodes"].split("-")[0]), int(gpus[1]) if gpus else 0, job.stderr


def advice(refusal):
    return re.search(r"these options would: (.*)", refusal.stderr)[1].split()


def test_a_job_with_no_size_gets_nodes_gpus_cpus_and_memory(cluster):
    whole, part = (cluster.submit(HOLDINGS, *each) for each in (HEADLINE, ["--vllm-tp=2"]))
    assert (whole.wait(), part.wait()) == (0, 0)
    assert holdings(whole.output()) == [(8, 16, 64000)] * 2
    assert holdings(part.output()) == [(2, 4, 16000)]
    (line,) = whole.stderr.splitlines()
    assert "8 instances of 2 GPUs need 16 GPUs; grew the job: --nodes=2 --gres=gpu:8" in line


def test_a_job_that_is_large_enough_is_left_alone_in_silence(cluster):
    job = cluster.submit(script("-N2 --gres=gpu:8 -c3 --mem=1G"), *HEADLINE)
    assert (job.wait(), job.stderr) == (0, "")
    assert holdings(job.output()) == [(8, 3, 1024)] * 2


@pytest.mark.parametrize("command", ["srun", "salloc"])
def test_srun_and_salloc_size(cluster, command):
    once = f'[ "${{SLURM_PROCID:-0}}" != 0 ] || {HOLDINGS}'
    done = cluster.run(command, *HEADLINE, "bash", "-c", once)
    assert holdings(done.stdout) == [(8, 16, 64000)] * 2
    assert done.stderr.count("grew the job") == 1
    small = cluster.run(command, *HEADLINE, "-N1", "true", check=False)
    assert small.returncode == 1 and "these options would: --nodes=2" in small.stderr


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_script_grows_and_its_plain_srun_runs_what_it_ran_before(make_cluster, spelling):
    cluster = make_cluster(*TYPED)
    lines = SPELLINGS[spelling]
    # Steps rotate over a job's nodes, so one proves little.
    steps = """
        steps() { for _ in 1 2; do srun sh -c 'echo $0 $SLURM_PROCID $SLURMD_NODENAME' $1; done; }
        steps plain
    """
    serving = f"""
        {HOLDINGS}
        vllm serve m &
        slurm-vllm url --wait
        steps serving
        srun -N$(scontrol show hostnames | wc -l) --overlap sh -c 'echo wide $SLURMD_NODENAME'
    """

    def ran(job, label):
        assert job.wait() == 0, job.output()[-500:]
        return sorted(re.findall(rf"^{label} (\d+ n\d)$", job.output(), re.M))

    before = ran(cluster.submit(script(lines, steps)), "plain")
    job = cluster.submit(script(lines, steps + serving), *HEADLINE)
    assert before and ran(job, "plain") == before and ran(job, "serving") == before
    held = holdings(job.output())
    assert sum(gpus for gpus, _, _ in held) == 16
    assert sorted(set(re.findall(r"^wide (n\d)$", job.output(), re.M))) == job.nodes
    assert "srun: " not in job.output()
    assert ("h100:" in job.stderr) == ("h100" in lines)


@pytest.mark.parametrize("export", ["--export=NIL", "--export-file=variables"])
def test_a_plain_srun_is_not_multiplied_in_a_job_with_its_own_environment(cluster, export):
    cluster.write("variables", "A=1\0")
    text = script("-N1 --gres=gpu:8", "/usr/bin/srun /bin/echo once")
    job = cluster.submit(text, *HEADLINE, export)
    assert job.wait() == 0 and len(job.nodes) == 2
    assert job.output().splitlines().count("once") == 1


def test_instances_are_packed_and_cpus_and_memory_grow_with_the_gpus(cluster):
    lines = "-N1 -n1 --gres=gpu:1 -c2 --mem=4000"
    assert granted(cluster, lines, "--vllm-instances=4") == [(4, 8, 16000)]
    assert granted(cluster, lines, *HEADLINE) == [(8, 16, 32000)] * 2


def test_a_shape_that_was_typed_or_that_the_script_counts_on_is_kept(cluster):
    four = "--vllm-instances=4"
    assert asked(cluster, "", "vllm serve m", "--gres=gpu:1", four)[:2] == (4, 1)
    for size in ("$SLURM_GPUS_ON_NODE", "$(nvidia-smi -L | wc -l)"):
        assert asked(cluster, "--gres=gpu:1", f"vllm serve m -tp {size}", four)[:2] == (4, 1)


@pytest.mark.parametrize(
    "body",
    [
        "vllm serve m -tp 2 &  # was -tp 8",
        "vllm serve m --config s.yaml",
        "vllm serve m -pcp 2",
        "vllm serve m -tp 2 & python train.py --tensor-parallel-size 8",
        "bash serve.sh",
    ],
)
def test_the_servers_own_words_size_the_job(cluster, body):
    cluster.write("sub/s.yaml", "tensor-parallel-size: 2")
    cluster.write("sub/serve.sh", 'flags=(-tp "${TP:-2}"); vllm serve m "${flags[@]}"')
    assert asked(cluster, "--chdir=sub", body, "--vllm-instances=3")[:2] == (1, 6)


def test_sizes_can_come_from_the_jobs_arguments_and_variables(cluster):
    def gpus(*options, **more):
        return asked(
            cluster, "", "vllm serve m -tp ${1:-${TP:-1}}", "--vllm-pp=1", *options, **more
        )[1]

    assert gpus(args=("4",)) == 4
    assert gpus(env={"TP": "2"}) == 2
    assert gpus("--export=ALL,TP=8") == 8
    assert gpus("--export=NONE", env={"TP": "2"}) == 1


def test_a_managed_service_is_sized_by_its_arguments(cluster):
    cluster.write("s.yaml", "tensor-parallel-size: 2")
    options = ("--vllm-model=m", "--vllm-args=--config s.yaml -pcp 2")
    assert asked(cluster, "", "true", *options)[:2] == (1, 4)


PINNED = "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve policy &\n"
JUDGE = "CUDA_VISIBLE_DEVICES=7 vllm serve judge --port 8001 &\n"


@pytest.mark.parametrize(
    ("lines", "body", "instances", "shape"),
    [
        ("--gres=gpu:8", PINNED, 8, (2, 8)),
        ("--gres=gpu:8", PINNED + JUDGE, 3, (2, 8)),
        ("--gres=gpu:2", "CUDA_VISIBLE_DEVICES=0,1 vllm serve m", 8, (1, 8)),
        ("-N2 --gres=gpu:8", "srun -N1 -w $last vllm serve m -tp 8", 2, (3, 8)),
    ],
    ids=["pin", "judge", "pin-of-all", "step"],
)
def test_room_is_added_for_what_the_script_keeps(cluster, lines, body, instances, shape):
    assert asked(cluster, lines, body, f"--vllm-instances={instances}")[:2] == shape


def test_a_pin_that_typed_options_leave_no_room_for_is_a_warning(cluster):
    *shape, said = asked(cluster, "--gres=gpu:8", PINNED, "-N1", "--vllm-instances=8")
    assert shape == [1, 8]
    assert re.search("warning: .* pins .* these options would: --nodes=2", said)


def test_an_only_that_matches_nothing_says_what_would(cluster):
    body = "vllm serve org/policy &\nslurm-vllm url --wait\nkill $!; wait"
    job = cluster.submit(body, "--vllm-only=polcy", "--vllm-instances=2")
    assert re.search("warning: .*'polcy'.* matches no server.* --vllm-only=policy", job.stderr)
    job.wait()
    assert "--vllm-only=polcy does not match it; --vllm-only=policy would" in job.output()


@pytest.mark.parametrize("private", ["nodes,partitions", "nodes", "partitions"])
def test_a_job_is_submitted_unsized_where_the_site_hides_its_nodes(make_cluster, private):
    cluster = make_cluster(conf=[f"PrivateData={private}"])
    *shape, said = asked(cluster, "", "true", *HEADLINE)
    assert shape == [1, 0] and "cannot be sized from here" in said
    options = (*said.rsplit(" with ", 1)[1].split(), *HEADLINE, "--vllm-layout=replicas")
    *shape, said = asked(cluster, "", "true", *options)
    assert shape == [2, 8] and "it asks for enough" in said
    with pytest.raises(Refused, match="no partition" if private == "nodes" else "invalid part"):
        cluster.submit("true", "-pnone", *HEADLINE)


def test_shards_grow_by_nodes_and_other_gres_are_kept(make_cluster):
    cluster = make_cluster(Nodes(3, gpus=4, gres="shard:16,nic:1"))
    for gres, count, kept in [("shard:2", "3", "shard:2"), ("gpu:1,nic:1", "1", "gpu:3,nic:1")]:
        job = cluster.submit(script(f"--gres={gres}"), "--hold", "--vllm-instances=3")
        fields = job.fields()
        job.cancel()
        assert fields["NumNodes"].split("-")[0] == count
        assert re.sub("gres[:/]", "", fields["TresPerNode"]) == kept


def test_a_model_path_may_name_an_arrays_task(cluster):
    assert asked(cluster, "", "true", "--array=0", "--vllm-model=./run-%A-%a")[:2] == (1, 1)
    with pytest.raises(Refused, match="run-0"):
        cluster.submit("true", "--array=0", "--vllm-model=./run-0")


def test_whole_nodes_are_filled_before_more_are_added(cluster):
    held = granted(cluster, "-N1 --exclusive --gres=gpu:2", "--vllm-tp=2", "--vllm-instances=4")
    assert [gpus for gpus, _, _ in held] == [8]


def test_typed_options_are_kept_and_the_rest_fits_around_them(cluster):
    assert granted(cluster, "-N1", "-N4", "-c3", "--mem=1G", *HEADLINE) == [(4, 3, 1024)] * 4
    assert granted(cluster, "--gres=gpu:2", "--gres", "gpu:6", *HEADLINE) == [(6, 12, 48000)] * 3


@pytest.mark.parametrize(
    ("lines", "typed"),
    [
        ("", "-N1"),
        ("--gpus=2 -n1", "-N1"),
        ("-N1 -n1", "--gres=gpu:2"),
        ("--gpus-per-task=1", "--ntasks=1"),
        ("--gpus=2", "--gpus=8"),
        ("", "--mem=1T"),
    ],
)
def test_typed_options_that_are_too_small_are_refused_with_some_that_work(cluster, lines, typed):
    with pytest.raises(Refused, match="need 16 GPUs") as refused:
        cluster.submit(script(lines), typed, *HEADLINE)
    held = granted(cluster, lines, *advice(refused.value), *HEADLINE)
    assert sum(gpus // 2 for gpus, _, _ in held) == 8


def test_a_mixed_partition_is_asked_for_a_shape_that_exists(make_cluster):
    cluster = make_cluster(*MIXED)
    typed = cluster.submit(script("--gres=gpu:a100:1"), *HEADLINE)
    assert typed.wait() == 0 and typed.nodes == ["n3", "n4", "n5", "n6"]
    assert holdings(typed.output()) == [(4, 8, 16000)] * 4
    assert granted(cluster, "", "--vllm-tp=4", "--vllm-instances=6") == [(4, 8, 16000)] * 6
    assert granted(cluster, "-Cfast", *HEADLINE) == [(8, 16, 64000)] * 2
    for options, cause in [
        (["--gres=gpu:h100:8", "--vllm-instances=17"], "2 nodes of 8 h100 GPUs"),
        (["--vllm-instances=33"], "2 nodes of 8 GPUs and 4 nodes of 4 GPUs; ask for fewer"),
        (["-pcpu", "--vllm-tp=2"], "partition cpu has no GPUs"),
        (["-pnone", "--vllm-tp=2"], "choose from gpu, cpu"),
    ]:
        with pytest.raises(Refused, match=cause):
            cluster.submit("true", *options)


def test_the_sites_defaults_and_limits_for_cpus_and_memory_hold(make_cluster):
    cluster = make_cluster(
        Nodes(4, partitions="defaults,hungry,capped"),
        conf=[
            "PartitionName=defaults DefCpuPerGPU=1 DefMemPerGPU=1000",
            "PartitionName=hungry DefCpuPerGPU=4",
            "PartitionName=capped MaxMemPerCPU=1000",
        ],
    )
    assert granted(cluster, "", *HEADLINE) == [(8, 8, 8000)] * 2
    assert granted(cluster, "-phungry", *HEADLINE) == [(4, 16, 32000)] * 4
    assert granted(cluster, "-pcapped", *HEADLINE) == [(8, 16, 16000)] * 2


def test_memory_by_the_cpu_or_gpu_still_fits_a_node(cluster):
    assert granted(cluster, "--mem-per-cpu=8000", *HEADLINE) == [(8, 8, 64000)] * 2
    assert granted(cluster, "--mem-per-gpu=16000", *HEADLINE) == [(4, 8, 64000)] * 4


def test_a_script_whose_tasks_take_several_nodes(cluster):
    held = granted(cluster, "--ntasks=16 --gpus-per-task=1", *HEADLINE)
    assert [gpus for gpus, _, _ in held] == [8, 8]


def test_a_site_limit_refuses_the_grown_job_and_the_user_sees_that_it_grew(cluster):
    cluster.disturbed = True
    settings = cluster.sandbox.folder / "etc"
    (settings / "job_submit.lua").write_text("""
        function slurm_job_submit(job)
            if job.min_nodes == 2 then
                slurm.log_user("one node each, please")
                return slurm.ERROR
            end
            return slurm.SUCCESS
        end
        function slurm_job_modify() return slurm.SUCCESS end
    """)
    with open(settings / "slurm.conf", "a") as conf:
        conf.write("JobSubmitPlugins=lua\n")
    cluster.slurm("scontrol", "reconfigure")
    probe = ("sbatch", "--test-only", "-N2", "--wrap=true")
    wait_until(lambda: "please" in cluster.run(*probe, check=False).stderr, "the site's limit")
    with pytest.raises(Refused, match="(?s)grew the job: --nodes=2.*one node each, please"):
        cluster.submit(script("-N1"), *HEADLINE)


def test_the_assumption_is_named_when_tp_is_not_given(cluster):
    for lines, body, said in [
        ("", "vllm serve m", "need 2 GPUs (assuming --vllm-tp=1, the default)"),
        ("", "vllm serve m -tp 4", "need 8 GPUs (assuming --vllm-tp=4, the script's flag)"),
        ("--gres=gpu:2", "vllm serve m -tp $SLURM_GPUS_ON_NODE", "tp=2, the script's GPUs a node"),
        ("--gres=gpu:2 -c1 --mem=1G", "vllm serve m", "(assuming --vllm-tp=1, the default)"),
    ]:
        file = cluster.write("script.sh", f"#!/bin/sh\n{script(lines, body)}\n")
        assert said in cluster.run("sbatch", "--test-only", "--vllm-instances=2", file).stderr


def random_request(rng):
    kind = rng.choice(["", "", "h100:", "a100:"])
    gpus = f"{kind}{rng.choice([1, 2, 3, 4])}"
    groups = [
        ["", "--nodes=1", "--nodes=1", "--nodes=2", "--nodes=1-3"],
        ["", "", "--ntasks=1", "--ntasks=2", "--ntasks=4", "--ntasks-per-node=2"],
        ["", f"--gres=gpu:{gpus}", *(f"--gpus{s}={gpus}" for s in ("", "-per-node", "-per-task"))],
        ["", "", "--cpus-per-task=2", "--cpus-per-gpu=2", "--exclusive"],
        ["", "", "--mem=2G", "--mem=0", "--mem-per-cpu=3000", "--mem-per-gpu=6000"],
    ]
    lines, typed = [], []
    for option in filter(None, map(rng.choice, groups)):
        (typed if rng.random() < 0.25 else lines).append(option)
    return " ".join(lines), typed, rng.choice([1, 2, 2, 3, 4, 8, 16]), rng.choice([1, 2, 3, 5])


def instances_held(gpus, width):
    """Whole instances on each node or, if no node holds one, equal shares of several."""
    if max(gpus) >= width:
        return sum(each // width for each in gpus)
    shares = (share for share in range(1, width) if width % share == 0)
    return max(sum(each >= share for each in gpus) * share // width for share in shares)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIZING_SEEDS", "2"))))
def test_any_request_starts_with_room_for_its_instances_or_is_refused_with_advice(
    make_cluster, seed
):
    cluster = make_cluster(*MIXED)
    rng = random.Random(seed)
    started, faults = [], []
    for _ in range(12):
        lines, typed, tp, instances = case = random_request(rng)
        ours = [f"--vllm-tp={tp}", f"--vllm-instances={instances}"]
        try:
            try:
                job = cluster.submit(script(lines), *typed, *ours)
            except Refused as refused:
                if "these options would" not in refused.stderr:
                    raise
                kept = "" if "in place of them all" in refused.stderr else lines
                job = cluster.submit(script(kept), *advice(refused), *ours)
            started.append((case, job))
        except Refused as refused:
            file = cluster.write("plain.sh", f"#!/bin/sh\n{script(lines)}\n")
            plain = cluster.run("sbatch", "--test-only", *typed, file, check=False)
            if plain.returncode == 0 and "ask for fewer instances" not in refused.stderr:
                faults.append((case, refused.stderr))
    for case, job in started:
        assert job.wait() == 0, case
        gpus = [each for each, _, _ in holdings(job.output())]
        if instances_held(gpus, case[2]) < case[3]:
            faults.append((case, job.stderr, gpus))
    assert started and faults == []


@pytest.mark.parametrize("way", ["sbatch --wait --output=said", "salloc"])
def test_no_step_waits_for_the_service_to_end(cluster, way):
    """From Slurm 23.11 on, one with CPUs a task and no task count would."""
    script = cluster.write(
        "steps.sh",
        """
        #!/bin/bash
        vllm serve m &>/dev/null & slurm-vllm url --wait
        for options in "-w n2" "-w n[1-2]" -r1 -N2 -N1-2 --vllm-tp=1; do
          echo "ran on $(srun $options printenv SLURMD_NODENAME | sort | xargs)"
        done >nodes
        kill $!; wait
        """,
    )
    cluster.run(*way.split(), "-c2", "--vllm-tp=2", "--vllm-instances=8", script)
    expected = ["n2", "n1 n2", "n2", "n1 n2", "n1 n2", "n1 n2"]
    assert (cluster.work / "nodes").read_text().splitlines() == [f"ran on {n}" for n in expected]
