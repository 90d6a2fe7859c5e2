"""Starting and ending the jobs of these tests, with our options and as a control without them."""

from collections.abc import Sequence

import pytest

from harness import Cluster, Job

# Serves in the background, and says "serving" when a client would find it so.
SERVE = """
{command} &
server=$!
until curl -sf localhost:{port}/health >/dev/null; do kill -0 $server || exit 9; sleep 2; done
"""
UNTIL_TOLD = """
trap 'exit 0' USR1
echo serving
wait $server
"""


def alone_and_with(*options: str, short: bool = False) -> pytest.MarkDecorator:
    """Gives a test `ours` twice: empty, and these options. `short` marks the second run."""
    marks = [pytest.mark.short] * short
    return pytest.mark.parametrize(
        "ours", [pytest.param((), id="alone"), pytest.param(options, id="ours", marks=marks)]
    )


def submit_server(
    cluster: Cluster, command: str, options: Sequence[str], port: int = 8000, before: str = ""
) -> Job:
    script = before + SERVE.format(command=command, port=port) + UNTIL_TOLD
    return cluster.submit(script, *options)


def serve(cluster: Cluster, command: str, options: Sequence[str], before: str = "") -> Job:
    job = submit_server(cluster, command, options, before=before)
    job.wait_for_output("^serving$")
    return job


def finish(job: Job) -> None:
    job.cancel("--batch", "--signal=USR1")
    assert job.wait() == 0
