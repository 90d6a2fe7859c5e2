"""However a script spells its flags, ours are understood and the others arrive as written."""

import os
import re

from job_scripts.helpers import ASK_AND_STOP, TWO_NODES, answers, assert_taken_over, submit

SIZED_BY_THE_SCRIPT = ("-N2", "--gres=gpu:8", "--vllm-timeout=5m")


def test_every_spelling_of_the_sizes_is_read(cluster):
    spellings = [
        "--tensor_parallel_size=8 --data_parallel_size 2",
        "-tp 1 -tp=8 -dp 2",
        "--tensor-par 8 --data-parallel-size=2",
    ]
    script = "\n".join(f"vllm serve m {flags} & {ASK_AND_STOP}" for flags in spellings)
    assert_taken_over(submit(cluster, script, SIZED_BY_THE_SCRIPT), len(spellings))


def test_an_option_beats_a_flag_and_other_flags_arrive_byte_for_byte(cluster):
    script = rf"""
        export RAW=$'\xfe\n two'
        vllm serve m --tensor-parallel-size $((SLURM_GPUS_ON_NODE / 4)) --max_model_len=4096 \
          --override-generation-config '{{"a": "$x  \"é\" *"}}' \
          --chat-template $'{{{{ a }}}}\xff\n\\' --response-role '' --seed -1 & {ASK_AND_STOP}
        """
    job = submit(cluster, script)
    assert_taken_over(job)
    assert job.output().count("--vllm-tp=8 replaces the script's --tensor-parallel-size 2") == 1
    written = [
        *(b"serve", b"m", b"--max_model_len=4096"),
        *(b"--override-generation-config", r'{"a": "$x  \"é\" *"}'.encode()),
        *(b"--chat-template", b"{{ a }}\xff\n\\", b"--response-role", b"", b"--seed", b"-1"),
    ]
    assert len(cluster.records()) == 2
    for record in cluster.records():
        assert [os.fsencode(word) for word in record["argv"][1 : len(written) + 1]] == written
        assert record["args"]["tensor_parallel_size"] == 8
        assert os.fsencode(record["env"]["RAW"]) == b"\xfe\n two"


def test_a_config_file_saved_on_windows_gives_model_port_sizes_and_key(cluster):
    lines = [
        "\ufeff# For the evaluation",
        "model: 'm'",
        "port: 9100  # not the default",
        "",
        "tensor_parallel_size: 8",
        "data-parallel-size: 2",
        "api-key: hunter2",
        "max-model-len: 512",
    ]
    (cluster.work / "s.yaml").write_bytes("\r\n".join(lines).encode())
    script = """
        vllm serve --config s.yaml &
        URL=http://localhost:9100 $ASK m -H 'Authorization: Bearer hunter2'
        kill $!; wait $!
        """
    job = submit(cluster, script, SIZED_BY_THE_SCRIPT)
    assert_taken_over(job)
    assert [each["args"]["max_model_len"] for each in cluster.records()] == [512, 512]
    assert "hunter2" not in job.output() + "".join(job.logs().values())


def test_a_key_is_enforced_and_never_logged(cluster):
    script = """
        check() {
          $ASK m -H 'Authorization: Bearer hunter2'
          curl -s -o /dev/null -w 'without: %{http_code}\\n' localhost:8000/v1/models
          slurm-vllm url --wait
          kill $!; wait $!
        }
        vllm serve m --api_key=hunter2 & check
        VLLM_API_KEY=hunter2 vllm serve m & check
        """
    job = submit(cluster, script)
    assert_taken_over(job, 2)
    assert job.output().count("without: 401") == 2
    kept = "".join(file.read_text() for file in job.log_dir.iterdir() if file.is_file())
    assert "hunter2" not in job.output() + kept


def test_the_endpoint_is_where_the_script_says(cluster):
    script = """
        export VLLM_PORT=$((9000 + RANDOM % 999))
        vllm serve m --host $(hostname) --port $VLLM_PORT &
        echo http://$(hostname):$VLLM_PORT >endpoint
        until [ -e asked ]; do sleep 0.1; done
        kill $!; wait $!

        vllm serve m --host 127.0.0.1 &
        $ASK
        curl -s $(hostname):8000/health; echo "from the network: $?"
        kill $!; wait $!

        vllm serve m --uds s.sock &
        $ASK m --unix-socket s.sock
        curl -s localhost:8000/health; echo "over TCP: $?"
        kill $!; wait $!
        """
    job = submit(cluster, script, ("--vllm-tp=4", "--vllm-instances=4"), env={"RANK": "3"})
    job.wait_for_output("slurm-vllm: ready")
    other_job = cluster.run("srun", "sh", "-c", "URL=$(cat endpoint) RANK=3 $ASK; touch asked")
    assert answers(other_job.stdout) == [job.nodes[1]]
    assert_taken_over(job, 2)
    assert "from the network: 7" in job.output()
    assert "over TCP: 7" in job.output()
    assert not any("VLLM_PORT" in each["env"] for each in cluster.records())


def test_bad_flags_fail_at_once_with_the_cause(cluster):
    cluster.write("bad.yaml", "port: [8000\n")
    script = """
        vllm serve m --port $UNSET; echo status $?
        vllm serve m --config bad.yaml 2>/dev/null; echo status $?
        vllm serve m --config absent.yaml; echo status $?
        vllm serve m --no-such-flag; echo status $?
        """
    job = submit(cluster, script, TWO_NODES)
    job.wait()
    output = job.output()
    assert re.findall(r"^status (\d+)$", output, re.M) == ["1", "1", "1", "2"]
    for cause in ("--port has no value", "read bad.yaml", "read absent.yaml", "--no-such-flag"):
        assert cause in output
    assert "WARNING: " not in output
