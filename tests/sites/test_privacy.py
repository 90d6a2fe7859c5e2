"""What we write is its user's alone, and colleagues can still find the service."""

import stat

import pytest

from harness.serving import DP, complete, finish, kill_server, serve

ASK = 'curl -sf "$OPENAI_BASE_URL/models" -H "Authorization: Bearer $1"'


def readable_by_bob(cluster, *folders):
    found = cluster.run("find", *folders, "-type", "f", "-readable", user="bob", check=False)
    return sorted(name.rpartition("/")[2] for name in found.stdout.splitlines())


def test_another_user_reads_no_log_but_gets_the_url(cluster):
    flags = "--enable-log-requests >closed/log 2>&1"
    job = serve(cluster, *DP, before="mkdir -m 700 closed", flags=flags)
    complete(cluster, job, prompt="a secret")
    assert len(job.logs()) == 2
    url = cluster.run("slurm-vllm", "url", "--wait", str(job.id)).stdout
    assert readable_by_bob(cluster, job.log_dir, cluster.tmp("n1")) == [f"{job.id}.model.url"]
    for host in ("login", "n1"):
        assert cluster.run("slurm-vllm", "url", str(job.id), user="bob", host=host).stdout == url
    logs = cluster.run("slurm-vllm", "logs", str(job.id), user="bob", check=False)
    assert "private unless log-mode opens them" in logs.stderr
    kill_server(job, "n1")
    assert job.wait() == 1
    assert "killed" not in (job.log_dir / f"{job.id}.model.url").read_text()
    assert "a secret" not in job.output()


def test_caches_and_the_index_are_private_too(cluster):
    finish(serve(cluster, *DP, "--vllm-layout=replicas"))
    home = cluster.sandbox.folder / "home/alice"
    for folder in (".cache/slurm-vllm", ".local/state/slurm-vllm"):
        assert stat.S_IMODE((home / folder).stat().st_mode) == 0o700


def test_the_user_can_open_the_logs_but_not_the_key(cluster):
    job = cluster.submit("true", *DP, "--vllm-model=m", "--vllm-log-mode=644")
    assert job.wait() == 0
    endings = [name.rpartition(".")[2] for name in readable_by_bob(cluster, job.log_dir)]
    assert sorted(endings) == ["json", "log", "log", "url"]
    assert len(list(job.log_dir.glob("*.key"))) == 1


@pytest.mark.parametrize("openai_key", ["", "sk-for-openai"])
def test_a_managed_service_takes_the_users_key_and_says_what_it_replaces(cluster, openai_key):
    script = f'ask() {{ {ASK}; }}; ask our-own-key && ask "$OPENAI_API_KEY" && ! ask wrong'
    keys = {"VLLM_API_KEY": "our-own-key", "OPENAI_API_KEY": openai_key}
    job = cluster.submit(script, *DP, "--vllm-model=m", env=keys)
    assert job.wait() == 0
    assert ("OPENAI_API_KEY is now the service's key" in job.output()) == bool(openai_key)
    assert not any("our-own-key" in text for text in [job.output(), *job.logs().values()])
