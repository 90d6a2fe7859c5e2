"""Real Podman, rootless, with an image whose entry point is the server."""

import os

import pytest

from containers import runtimes
from containers.helpers import prepare
from job_scripts.helpers import answers, assert_taken_over, submit

pytestmark = pytest.mark.containers


@pytest.fixture
def cluster(make_cluster):
    return prepare(runtimes.podman(make_cluster))


def test_the_entry_point_of_a_detached_container_behind_a_sites_wrapper(cluster):
    cluster.write(
        "site/bin/podman-hpc",
        """
        #!/usr/bin/python3
        import os, sys
        os.execvp("podman", ["podman", *(word for word in sys.argv[1:] if word != "--gpu")])
        """,
    )
    cluster.activate(cluster.work / "site")
    script = """
        podman-hpc run -d --name server --network host -v $PWD:/mnt -e HF_TOKEN=hunter2 \
          --gpu $IMAGE --model m
        $ASK; slurm-vllm url --wait
        podman-hpc stop server; podman-hpc wait server; podman-hpc logs server
        podman-hpc rm server
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    assert "\n0\n" in job.output()
    assert "Application startup complete" in job.output()
    for record in cluster.records():
        assert record["env"]["PYTHONPATH"] == "/of/the/image"
        assert record["env"]["HF_TOKEN"] == "hunter2"
    logs = "".join(job.logs().values())
    assert "podman-hpc run" in logs
    assert "hunter2" not in logs
    for node in cluster.nodes:
        assert not list(cluster.tmp(node).glob("podman/storage/vfs-containers/*/userdata"))


@pytest.mark.skipif(not os.path.exists("/dev/net/tun"), reason="this kernel has no tun device")
def test_a_private_network_needs_a_published_port(cluster):
    script = """
        podman run --rm -v $PWD:/mnt $IMAGE m; echo "status $?"
        podman run --rm -v $PWD:/mnt -p 9000:8000 $IMAGE m &
        URL=http://localhost:9000 $ASK; slurm-vllm url --wait
        kill $!; wait $!
        """
    job = submit(cluster, script)
    assert job.wait() == 0
    job.wait_for_output("Podman container has a private network.* -p PORT:PORT\n(.*\n)*status 1")
    assert answers(job.output()) == [job.nodes[1]]
    assert f"\nhttp://{cluster.address('n1')}:9000/v1\n" in job.output()
