"""How the nodes of an instance that spans several meet, at --master-addr and --master-port."""

import time

from standin.process import hang

from standin import network
from vllm import worker
from vllm.logger import Failure


def check_same_config(ours, theirs, rank):
    different = {name: (ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]}
    if different:
        raise Failure(
            f"RuntimeError: Configuration mismatch detected for engine {rank}. All DP workers "
            f"must have identical configurations. Different: {different}"
        )


def collective_timeout(seconds):
    return Failure(
        "torch.distributed.DistBackendError: Watchdog caught collective operation timeout: "
        f"ran for {seconds * 1000:.0f} milliseconds before timing out."
    )


def wait_for_peer(link, seconds):
    """A peer that is gone looks the same as one that is slow."""
    deadline = time.monotonic() + seconds
    try:
        if message := link.receive(seconds):
            return message
    except TimeoutError:
        pass
    time.sleep(max(deadline - time.monotonic(), 0))
    raise collective_timeout(seconds)


def introduce(job, address, **extra):
    callback = worker.offer_callback(address[0])
    try:
        link = network.connect(address, job["device_timeout"])
    except TimeoutError as error:
        raise Failure(
            "torch.distributed.DistNetworkError: The client socket has timed out while trying "
            f"to connect to {error}"
        ) from None
    seat = [job["dp_rank"], job["part"]]
    link.send(seat=seat, shared=job["shared"], callback=callback, **extra)
    return link


def gather(job, listener, seats):
    """Accepts one peer for each (DP rank, part), and returns {seat: (link, greeting)}."""
    deadline = time.monotonic() + job["device_timeout"]
    joined = {}
    while len(joined) < len(seats):
        try:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            link = network.Link(listener.accept()[0])
            greeting = link.receive(deadline - time.monotonic())
        except TimeoutError:
            raise Failure(
                f"torch.distributed.DistStoreError: Timed out after {job['device_timeout']:g} "
                f"seconds waiting for clients. {len(joined) + 1}/{len(seats) + 1} clients joined."
            ) from None
        if not greeting:
            link.close()
            continue
        seat = tuple(greeting["seat"])
        check_same_config(job["shared"], greeting["shared"], seat[0])
        if seat in joined or seat not in seats:
            raise Failure(f"RuntimeError: Duplicate or unexpected (DP rank, node) {seat}")
        worker.call_back(greeting["callback"])
        joined[seat] = link, greeting
    worker.held.append(listener)
    return joined


def gather_own(job, listener, parts):
    joined = gather(job, listener, {(job["dp_rank"], part) for part in parts})
    followers = [joined[seat][0] for seat in sorted(joined)]
    for link in followers:
        link.send(leader=None)
    return followers


def lead(job):
    """Returns the links to the other nodes of this instance."""
    host, port = job["master"]
    if job["dp_rank"] > 0:
        if not job["lockstep"]:
            # Dense instances each think that they are alone, and all claim the one port.
            raise Failure(worker.port_in_use(port))
        listener = worker.listen_on_host_ip(host)
        worker.held.append(introduce(job, job["master"], leader=listener.getsockname()[:2]))
        return gather_own(job, listener, range(1, job["span"]))
    if not network.is_local(host):
        time.sleep(job["device_timeout"])
        raise Failure(f"torch.distributed.DistNetworkError: timed out connecting to {host}")
    try:
        listener = network.listen_everywhere(host, port)
    except OSError:
        raise Failure(worker.port_in_use(port)) from None
    seats = {(rank, part) for rank in range(job["dp"]) for part in range(job["span"])}
    joined = gather(job, listener, seats - {(0, 0)})
    for (rank, part), (link, _) in joined.items():
        if part:
            link.send(leader=joined[rank, 0][1]["leader"] if rank else None)
    return [joined[0, part][0] for part in range(1, job["span"])]


def follow(job):
    """Returns the link to the first node of this instance."""
    link = introduce(job, job["master"])
    if leader := wait_for_peer(link, job["device_timeout"])["leader"]:
        link = introduce(job, leader)
        wait_for_peer(link, job["device_timeout"])
    return link


def next_message(link):
    """Nothing has a heartbeat: a process whose peer is gone stays for ever."""
    return link.receive() or hang()
