"""`slurm-vllm plan job.sh`, beside what the same script then runs."""

import json

import pytest

from harness import Nodes

SCRIPT = """
    #!/bin/bash
    #SBATCH --gres=gpu:2 --vllm-instances=8
    TP=2
    cat >made.yaml <<EOF
    max-model-len: 512
    EOF
    nohup vllm serve org/m -tp $TP --port $(echo 8000) --config made.yaml --api-key sesame "$@" &
    slurm-vllm url --wait
"""


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(Nodes(4), Nodes(4, gpus=4, partitions="small"), plugin=False)
    cluster.aliased = True
    cluster.write("job.sh", SCRIPT)
    return cluster


def plan(cluster, *words):
    return cluster.run("slurm-vllm", "plan", *words, check=False)


@pytest.mark.parametrize(("words", "nodes"), [((), 2), (("-p", "small", "--vllm-instances=6"), 3)])
def test_it_foretells_the_job_and_each_nodes_command(cluster, words, nodes):
    done = plan(cluster, "--json", *words, "job.sh")
    assert done.stderr == "slurm-vllm: the script computes --port, so the plan goes without\n"
    assert "sesame" not in done.stdout
    assert cluster.slurm("squeue", "--noheader") == ""
    planned = json.loads(done.stdout)
    job = cluster.sbatch(*words, "job.sh")
    assert job.wait() == 0
    assert job.stderr.endswith(f"grew the job: {' '.join(planned['job']['added'])}\n")
    assert planned["job"]["nodes"] == len(job.nodes) == nodes

    def ranks(argv):
        return [argv[at + 1] for at, word in enumerate(argv) if word.endswith(("-local", "-rank"))]

    (group,) = planned["services"][0]["groups"]
    assert [(",".join(each["gpus"]), ranks(each["argv"])) for each in group["launches"]] == [
        (each["env"]["CUDA_VISIBLE_DEVICES"], ranks(each["argv"]))
        for each in cluster.records()
        if each["host"] != "login"
    ]


def test_both_spellings_give_the_same_text(cluster):
    text = plan(cluster, "--vllm-tp=4", "--vllm-instances", "4", "job.sh").stdout
    assert text == plan(cluster, "--tp", "4", "--instances=4", "job.sh").stdout
    assert "grew the job: --nodes=2" in text and "The job has 2 nodes of 8 GPUs." in text
    assert "accepts the server's flags" in text and "\nnode1: " in text and "--headless" in text


def test_with_given_nodes_it_needs_no_slurm(cluster):
    cluster.stop_controller()
    assert "on 4 nodes" in plan(cluster, "--cluster=4x4", "job.sh").stdout


def test_a_typo_fails_before_the_queue(cluster, standin):
    typo = ("job.sh", "--max-num-seqz", "8")
    done = plan(cluster, *typo)
    assert done.returncode == 1 and "unrecognized arguments: --max-num-seqz 8" in done.stderr
    assert plan(cluster, "--vllm-version=0.32.0", *typo).returncode == 0
    assert plan(cluster, "--cluster=1x1", "--", "vllm", "serve", "m", "--bogus").returncode == 1

    # The vLLM that counts is the one that the script activates.
    activate = f"#!/bin/bash\nsource {standin('0.8.5')}/bin/activate\n"
    cluster.write("old.sh", f"{activate}vllm serve m --uds /tmp/s\n")
    assert "vLLM 0.8.5 refuses" in plan(cluster, "old.sh").stderr
    cluster.write("other.sh", "#!/bin/bash\nconda run -n x vllm serve m --bogus\n")
    done = plan(cluster, "--tp=1", "other.sh")
    assert done.returncode == 0 and "flags are not checked" in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("missing.sh", "cannot read the script missing.sh"),
        ("-N1 --tp=2 job.sh", "these options would: --nodes=2"),
        ("-p none job.sh", "choose from gpu, small"),
        ("--tpp 2 job.sh", "--tp"),
        ("-p gpu -- vllm serve m", "needs a job script"),
    ],
)
def test_what_cannot_be_submitted_is_refused(cluster, words, expected):
    done = plan(cluster, *words.split())
    assert done.returncode != 0 and expected in done.stderr and done.stdout == ""
