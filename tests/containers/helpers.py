"""What the tests of containers share."""

import re

from harness import Cluster, Job

# The image has no curl. It waits for the server, then names the hosts that answer for rank 1.
ASK = """
import json, os, sys, time, urllib.request as web
url = os.environ.get("URL", "http://localhost:8000")
body = json.dumps({"model": "m", "prompt": "a"}).encode()
headers = {"Content-Type": "application/json", "X-data-parallel-rank": os.environ.get("RANK", "1")}
while True:
    try:
        answer = web.urlopen(web.Request(url + "/v1/completions", body, headers))
        break
    except OSError:
        time.sleep(0.1)
print("answered by", *json.load(answer)["standin"]["hosts"])
"""
# A script for the inside that treats its server as one process.
SERVE = """
#!/bin/bash
echo set-up >>/mnt/ran
export LATE='a "b"; c' VLLM_API_KEY= PYTHONPATH=/own
mkdir -p /mnt/sub; cd /mnt/sub
vllm serve m >server.log 2>&1 &
python3 /mnt/ask.py
until [[ $(<server.log) = *"slurm-vllm: ready"* ]]; do sleep 0.1; done
kill -0 $! && kill $!; wait $!
echo "status $?"
"""


def prepare(cluster: Cluster) -> Cluster:
    cluster.write("ask.py", ASK)
    cluster.write("serve.sh", SERVE)
    return cluster


def assert_served_from_script(job: Job) -> None:
    """The outcome of `SERVE`, with one instance of 8 GPUs on each of two nodes."""
    cluster = job.cluster
    assert job.wait() == 0
    assert re.findall("^(?:answered|status).*", job.output(), re.M) == [
        f"answered by {job.nodes[1]}",
        "status 0",
    ]
    assert not re.search("WARNING: |warning: |preloaded", job.output())
    assert "Application startup complete" in (cluster.work / "sub/server.log").read_text()
    assert (cluster.work / "ran").read_text() == "set-up\n"
    records = cluster.records()
    assert [each["host"] for each in records] == job.nodes
    for each in records:
        assert each["argv"][0] == "/opt/engine/bin/vllm"
        assert (each["cwd"], each["env"]["LATE"]) == ("/mnt/sub", 'a "b"; c')
        assert each["env"]["CUDA_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7"
        assert (each["env"]["PYTHONPATH"], each["env"].get("LD_PRELOAD")) == ("/own", None)
