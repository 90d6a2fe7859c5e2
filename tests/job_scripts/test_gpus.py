"""A server uses only what the script left to it, and GPUs that idle are named."""

import re
from textwrap import dedent

import pytest

from harness.serving import complete, finish
from job_scripts.helpers import ASK_AND_STOP, OWN_RANK, TWO_NODES, answers, prepare
from job_scripts.helpers import submit as submit_script

HOLD = "trap 'kill $(jobs -p); wait; exit 0' USR1; wait"
IDLE = r"added for the --vllm options sit idle \((.*?)\)"


def serving(cluster, script, *options, servers=1):
    job = cluster.submit(f"{dedent(script)}\n{HOLD}", *options)
    job.wait_for_output("(?s)" + ".*".join(["slurm-vllm: ready"] * servers))
    return job


def gpus(cluster, model):
    """By node, the GPUs that the engines of a model were shown."""
    shown = {}
    for each in cluster.records():
        if model in each["argv"]:
            shown.setdefault(each["host"], []).extend(
                each["env"]["CUDA_VISIBLE_DEVICES"].split(",")
            )
    return shown


@pytest.mark.parametrize(
    "server",
    [
        "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve m",
        "export CUDA_VISIBLE_DEVICES=4,5,6\nvllm serve m",
        "vllm serve m --device-ids 4,5,6",
    ],
)
def test_a_pin_holds_and_the_job_is_sized_for_it(cluster, server):
    job = serving(cluster, f"#SBATCH --gres=gpu:8\n{server} &", "--vllm-instances=8")
    first, second = job.nodes
    used = gpus(cluster, "m")
    assert (used[first], len(used[second])) == (["4", "5", "6"], 5)
    finish(job)


def test_a_pin_that_sizing_cannot_see_is_refused_and_not_overruled(cluster):
    script = "CUDA_VISIBLE_DEVICES=$(echo 7) vllm serve judge"
    job = cluster.submit(script, "-N1", "--gres=gpu:8", "--vllm-instances=3")
    assert job.wait() == 1
    assert "leaves this server only 7 of its GPUs on n1; widen" in job.output()
    assert cluster.records() == []


def test_gpus_that_were_added_are_the_servers_alone(cluster):
    script = """
        #SBATCH --gres=gpu:2
        echo "script: $CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE"
        srun sh -c 'echo "step: $CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE"'
    """
    control = cluster.submit(script)
    assert control.wait() == 0
    job = serving(cluster, f"{script}    CUDA_VISIBLE_DEVICES=0,1 vllm serve m &", "--vllm-tp=8")
    assert job.output().startswith(control.output())
    assert control.output() == "script: 0,1 2\nstep: 0,1 2\n"
    assert gpus(cluster, "m") == {"n1": list("01234567")}
    finish(job)


def test_a_server_that_places_itself_still_gets_the_added_gpus(cluster):
    server = "vllm serve m -tp 4 --data-parallel-address 127.0.0.1"
    job = cluster.submit(f"#SBATCH --gres=gpu:1\n{server} &\n{HOLD}", "--vllm-tp=4")
    job.wait_for_output("Application startup complete")
    assert gpus(cluster, "m") == {"n1": list("0123")}
    finish(job)


def test_an_unpinned_server_avoids_a_running_trainers_gpus(cluster):
    script = """
        CUDA_VISIBLE_DEVICES=$(echo 1,2) sleep 600 &
        until pgrep -P $$ sleep; do :; done
        vllm serve m &
    """
    job = serving(cluster, script, "-N1", "--gres=gpu:4", "--vllm-instances=2")
    assert gpus(cluster, "m") == {"n1": ["0", "3"]}
    finish(job)


IN_A_STEP = """
    last=$(scontrol show hostnames | sed -n 2p)
    srun -N1 -n1 -w $last vllm serve m -tp 8 &
"""


def test_a_server_in_a_step_leaves_the_scripts_other_nodes_alone(cluster):
    job = serving(cluster, f"    #SBATCH -N2 --gres=gpu:8{IN_A_STEP}", "--vllm-instances=2")
    assert list(gpus(cluster, "m")) == job.nodes[1:]
    finish(job)


def test_with_no_node_to_add_it_is_refused_with_a_fix_that_works(cluster):
    options = ("-N2", "--gres=gpu:8", "--vllm-instances=2")
    job = cluster.submit(f"{IN_A_STEP}    wait $!", *options)
    assert job.wait() == 1
    assert re.search("the script keeps n1 .* with --vllm-nodes", job.output())
    finish(serving(cluster, IN_A_STEP, *options, "--vllm-nodes=0-1"))


def test_the_tasks_of_one_server_do_not_pin_it_to_the_first_ones_gpu(cluster):
    options = ("-N1", "-n4", "--gpus-per-task=1", "--vllm-instances=4")
    job = serving(cluster, "srun vllm serve m &", *options)
    assert gpus(cluster, "m") == {"n1": list("0123")}
    finish(job)


@pytest.mark.parametrize("instances", [1, 2])
def test_servers_share_a_gpu_as_they_do_alone(cluster, instances):
    script = """
        vllm serve a --gpu-memory-utilization 0.4 &
        vllm serve b --gpu-memory-utilization 0.4 --port 8001 &
    """
    control = cluster.submit(f"{script}\n{HOLD}", "--gres=gpu:1", "-w", "n4")
    options = (f"--gres=gpu:{instances}", "-w", "n1", f"--vllm-instances={instances}")
    job = serving(cluster, script, *options, servers=2)
    control.wait_for_output("(?s)startup complete.*startup complete")
    for each in (job, control):
        used = [
            complete(cluster, each, 0, port, model)["gpus"]
            for port, model in [(8000, "a"), (8001, "b")]
        ]
        assert used == [{each.nodes[0]: ["0"]}] * 2
        finish(each)


def test_an_interactive_step_gets_the_service(cluster):
    prepare(cluster)
    typed = f"vllm serve m >server.log 2>&1 & {ASK_AND_STOP}; exit\n"
    shell = f"{cluster.srun} {' '.join(TWO_NODES)} --pty bash --norc"
    terminal = cluster.start("script", "-qec", shell, "/dev/null")
    terminal.stdin.write(typed)
    terminal.stdin.flush()
    assert terminal.wait(60) == 0
    assert "answered by n2" in terminal.stdout.read()


def test_a_misspelt_only_is_said_with_what_would_match(cluster):
    script = f"#SBATCH --gres=gpu:8\nvllm serve $(echo policy) &\n{HOLD}"
    job = cluster.submit(script, *TWO_NODES, "--vllm-only=polcy")
    assert job.wait_for_output(IDLE)[1] == "8 on n2"
    assert "--vllm-only=policy" in job.output()
    finish(job)


def test_nodes_beside_a_launcher_of_the_scripts_own_are_named(cluster):
    cluster.write("rank.sh", OWN_RANK)
    script = f"#SBATCH -N2 --gres=gpu:8\nsrun bash rank.sh &\n{HOLD}"
    job = cluster.submit(script, *TWO_NODES, "--vllm-pp=2")
    assert job.wait_for_output(IDLE)[1] == "8 on n3, 8 on n4"
    finish(job)


def test_a_service_that_uses_what_was_added_is_not_warned_of(cluster):
    job = serving(cluster, "vllm serve m &", *TWO_NODES)
    # A later job that does idle is the clock.
    clock = cluster.submit(f"sleep 600 &\n{HOLD}", *TWO_NODES)
    clock.wait_for_output(IDLE)
    finish(clock)
    finish(job)
    assert "sit idle" not in job.output()


def test_a_program_in_front_of_the_server_runs_in_every_task(cluster):
    cluster.write("each.sh", 'echo "task $SLURM_PROCID: $*"')
    job = submit_script(cluster, "srun -N2 sh each.sh vllm serve m")
    assert job.wait() == 0
    ran = re.findall("^task .*", job.output(), re.M)
    assert sorted(ran) == ["task 0: vllm serve m", "task 1: vllm serve m"]


def test_more_instances_than_a_scripts_own_ray_holds_get_clusters_of_their_own(cluster):
    cluster.allow_in_tmp("ray")
    script = """
        #SBATCH -N2 --gres=gpu:8
        nodes=($(scontrol show hostnames))
        srun -N1 -n1 -w ${nodes[0]} --overlap ray start --head --port 6379 --block &
        until ray status --address ${nodes[0]}:6379 2>/dev/null; do sleep 0.1; done
        srun -N1 -n1 -w ${nodes[1]} --overlap ray start --address ${nodes[0]}:6379 --block &
        vllm serve m -tp 8 -pp 2 --distributed-executor-backend ray &
        RANK=0 $ASK
        trap 'exit 0' USR1; wait
    """
    job = submit_script(cluster, script, ("--vllm-instances=2",))
    job.wait_for_output("all 2 replicas are serving")
    job.wait_for_output("^answered by")
    assert answers(job.output())[0] in ("n1 n2", "n3 n4")
    assert "so the service does not use it" in job.output()
    finish(job)
