"""Files and environments that a script has put on its own node only."""

import hashlib
import json
import os
import shutil

from job_scripts.helpers import TWO_NODES, assert_taken_over, submit

IN_TMPDIR = """
export TMPDIR=/tmp/job-$SLURM_JOB_ID
mkdir $TMPDIR && cd $TMPDIR
trap 'rm -r $TMPDIR' EXIT
"""


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {
        str(file.relative_to(folder)): hashlib.md5(file.read_bytes()).digest() for file in files
    }


def test_what_the_command_names_reaches_the_other_node_and_leaves_it(cluster):
    for name in ("model", "draft"):
        cluster.write(f"source/{name}/config.json", "{}")
        (cluster.work / f"source/{name}/model.bin").write_bytes(os.urandom(3_000_000))
    cluster.write("source/adapter/adapter_config.json", "{}")
    cluster.write("source/my template.jinja", "{{ messages }}")
    cluster.write("source/s.yaml", "speculative-config:\n  model: ./draft\n")
    script = f"""{IN_TMPDIR}
        cp -r $SLURM_SUBMIT_DIR/source/. .
        echo private >unnamed
        vllm serve $TMPDIR/model --served-model-name m --config s.yaml \\
          --chat-template="my template.jinja" --lora-modules a=$TMPDIR/adapter &
        $ASK
        until [ -e $SLURM_SUBMIT_DIR/compared ]; do sleep 0.1; done
        kill $!; wait $!
        """
    job = submit(cluster, script)
    job.wait_for_output("^answered by")
    other = cluster.tmp(job.nodes[1])
    (root,) = other.glob("slurm-copies-*")
    copies = {name: digest for copy in root.iterdir() for name, digest in contents(copy).items()}
    assert copies == contents(cluster.work / "source")
    assert root.stat().st_mode & 0o077 == 0
    # Not even the working directory or TMPDIR is made outside our folders.
    assert all(entry.name.startswith("slurm-") for entry in other.iterdir())
    record = cluster.records()[1]
    draft = json.loads(record["args"]["speculative_config"])["model"]
    for folder in (draft, record["env"]["TMPDIR"], record["cwd"]):
        cluster.run("test", "-d", folder, host=job.nodes[1])
    cluster.write("compared", "")
    assert_taken_over(job)
    assert f"/model (2 files, 4 MB) to {job.nodes[1]}" in job.output()


def test_another_file_at_the_same_path_is_neither_used_nor_replaced(cluster):
    cluster.allow_in_tmp("t.jinja")
    script = """
        srun -N2 sh -c 'hostname >/tmp/t.jinja'
        vllm serve m --chat-template /tmp/t.jinja &
        $ASK
        srun -N2 sh -c 'echo "copy: $(cat /tmp/slurm-copies-*/*/t.jinja)"'
        kill $!; wait $!
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    first, other = job.nodes
    assert job.output().count(f"copy: {first}\n") == 2
    assert "slurm-copies-" in cluster.records()[1]["args"]["chat_template"]
    assert (cluster.tmp(other) / "t.jinja").read_text() == f"{other}\n"


def test_a_file_that_would_fill_the_other_node_is_refused(cluster):
    sparse = shutil.disk_usage(cluster.tmp("n1")).total * 2
    script = f"""{IN_TMPDIR}
        truncate -s {sparse} huge
        vllm serve m --chat-template huge
        """
    job = submit(cluster, script, (*TWO_NODES, "--vllm-timeout=1m"))
    assert job.wait() == 1
    job.wait_for_output("huge is not on shared storage, .* MB are free; put it on storage")
    assert "copying" not in job.output()


def test_an_environment_on_one_node_fails_at_once_with_the_fix(cluster, standin):
    script = f"""{IN_TMPDIR}
        cp -r {standin()} venv
        sed -i "1s|.*|#!$TMPDIR/venv/bin/python|" venv/bin/vllm
        venv/bin/vllm serve m
        """
    job = submit(cluster, script)
    assert job.wait() == 1
    job.wait_for_output(f"{job.nodes[1]}: .*/venv/.* put the environment on shared storage")
    assert not cluster.records()
