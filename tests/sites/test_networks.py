"""Networks as real clusters have them."""

import re
from contextlib import ExitStack, contextmanager

import pytest

from harness.serving import ONE_GPU_EACH, complete, finish, serve

ON_TWO = (*ONE_GPU_EACH, "-w", "n[1-2]")


@contextmanager
def changed(cluster, host, do, undo):
    """Changes one sandbox host, which later tests share."""
    cluster.run(*do, host=host, user="root")
    try:
        yield
    finally:
        cluster.run(*undo, host=host, user="root")


@pytest.mark.parametrize("shape", ["instances=2", "instances=2 layout=replicas", "tp=2"])
def test_rendezvous_on_a_network_with_ipv6_only(cluster, shape):
    with ExitStack() as changes:
        for number in (1, 2):
            address = (f"fd77::{number}/64", "dev", "eth0")
            add, remove = ("ip", "addr", "add", *address, "nodad"), ("ip", "addr", "del", *address)
            changes.enter_context(changed(cluster, f"n{number}", add, remove))
        options = [f"--vllm-{option}" for option in (*shape.split(), "iface=fd77::/64")]
        job = serve(cluster, *ON_TWO, *options, before="echo ray=$RAY_HEAD_NODE_IP")
        if "replicas" in shape:
            job.wait_for_output("replicas are serving")
        complete(cluster, job)
        assert [each["env"]["VLLM_HOST_IP"] for each in cluster.records()] == ["fd77::1", "fd77::2"]
        assert re.search(r"^ray=\[fd77::1\]:\d+$", job.output(), re.M)
        finish(job)


@pytest.mark.parametrize("resolves_to", ["127.0.1.1", None])
def test_host_names_that_resolve_to_loopback_or_not_at_all(cluster, resolves_to):
    with ExitStack() as changes:
        for host in ("n1", "n2"):
            known = cluster.run("cat", "/etc/hosts", host=host).stdout
            file = cluster.write(
                host, f"{known}{resolves_to} odd-{host}\n" if resolves_to else known
            )
            mount = ("mount", "--bind", file, "/etc/hosts")
            changes.enter_context(changed(cluster, host, mount, ("umount", "-l", "/etc/hosts")))
            rename = ("hostname", f"odd-{host}")
            changes.enter_context(changed(cluster, host, rename, ("hostname", host)))
        script = "echo head=$HEAD_NODE_IP; export STANDIN_RECORD="
        job = serve(cluster, *ON_TWO, "--vllm-instances=2", before=script)
        assert "head=10.77.0.1\n" in job.output()
        assert "ready at http://10.77.0.1:8000/v1" in job.output()
        assert complete(cluster, job, 1)["hosts"] == ["odd-n2"]
        finish(job)


def test_our_ports_avoid_an_odd_ephemeral_range(cluster):
    setting = "net.ipv4.ip_local_port_range"
    before = cluster.run("sysctl", "-n", setting, host="n1", user="root").stdout.strip()
    do, undo = ("sysctl", f"{setting}=10000 29900"), ("sysctl", f"{setting}={before}")
    with changed(cluster, "n1", do, undo):
        job = serve(cluster, *ON_TWO, "--vllm-instances=2")
        assert int(cluster.records()[0]["args"]["data_parallel_rpc_port"]) > 29900
        finish(job)


def test_nccl_is_kept_from_an_address_that_leads_to_no_other_node(make_cluster):
    cluster = make_cluster(second_net=True)
    address = (f"{cluster.address('n2', 'ib0')}/24", "dev", "ib0")
    with changed(cluster, "n2", ("ip", "addr", "del", *address), ("ip", "addr", "add", *address)):
        job = serve(cluster, *ON_TWO, "--vllm-instances=2")
        assert cluster.records()[0]["env"]["NCCL_SOCKET_IFNAME"] == "eth0"
        finish(job)
