"""Drives the sandbox cluster from tests and benchmarks. docs/testing.md shows how."""

from .cluster import Cluster, Leftovers, Response
from .job import Job, Refused, without_step_handovers
from .processes import Process
from .sandbox import Nodes, Sandbox, Spec
from .waiting import wait_until

__all__ = [
    "Cluster",
    "Job",
    "Leftovers",
    "Nodes",
    "Process",
    "Refused",
    "Response",
    "Sandbox",
    "Spec",
    "wait_until",
    "without_step_handovers",
]
