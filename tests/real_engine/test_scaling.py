"""Real vLLM in extra jobs."""

import openai

from harness import Job, wait_until
from harness.engines import CHAT_MODEL, SMALL_FLAGS
from harness.scaling import queued, status
from harness.serving import slow


@slow
def test_a_request_wakes_it_and_a_successor_takes_over_under_an_openai_client(real_cluster):
    cluster = real_cluster
    # It leaves room for the home, which shares a node with one of the jobs.
    extra = "--vllm-extra-jobs=-t 3 --cpus-per-task=1 --mem=8G"
    script = f"vllm serve {CHAT_MODEL} --api-key k3y {SMALL_FLAGS}"
    home = cluster.submit(script, "--vllm-name=chat", "--vllm-instances=0-1", extra)
    url = cluster.run("slurm-vllm", "url", "--wait", "chat").stdout.strip()
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": CHAT_MODEL, "messages": messages, "max_tokens": 12, "temperature": 0}

    with (
        cluster.network("login"),
        openai.OpenAI(base_url=url, api_key="k3y", max_retries=0) as client,
    ):
        assert [model.id for model in client.models.list()] == [CHAT_MODEL]
        assert not queued(cluster)
        text = client.chat.completions.create(**asked).choices[0].message.content
        assert "Paris" in text
        first = Job(cluster, queued(cluster)[0])

        def has_passed_on():
            chunks = client.chat.completions.create(**asked, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
            assert client.chat.completions.create(**asked).choices[0].message.content == text
            return first.has_ended()

        wait_until(has_passed_on, "the first job to end", 240)
        assert has_passed_on()
    assert first.state == "COMPLETED"
    assert f"ending extra job {first.id}, as others have taken over" in home.output()
    assert all(rank["requests"] for rank in status(cluster)["ranks"][:2])
    cluster.run("slurm-vllm", "stop", "chat")
    assert home.wait() == 0 and not queued(cluster, "PD,R")
