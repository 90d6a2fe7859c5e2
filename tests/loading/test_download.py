"""The download script, with a real hub client, against the mock hub."""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request

import pytest

from harness import engines
from harness.mock_hub import MockHub
from harness.paths import CACHE, ROOT

pytestmark = pytest.mark.real

# The variable names a Python with another release of huggingface_hub.
PYTHON = os.environ.get("SLURM_VLLM_HUB_PYTHON", engines.REAL_VLLM / "bin/python")
SCRIPT = ROOT / "model/python/download.py"
MODEL = "acme/tiny"
SIDE = {"config.json": "{}", "tokenizer.json": '{"a": 1}'}
SHARDS = {f"model-0000{n}-of-00002.safetensors": str(n) * 5000 for n in (1, 2)}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {n: n for n in SHARDS}})}
SHARDED = SIDE | SHARDS | INDEX
MISTRAL = {"consolidated.safetensors": "mistral"}
BIN = {"pytorch_model.bin": "pickled"}


class Site:
    def __init__(self, folder, hub):
        self.folder, self.hub = folder, hub
        self.cache = folder / "hf/hub"
        self.env = {
            "HOME": str(folder),
            "HF_HOME": str(folder / "hf"),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": str(folder / "python"),
        }

    def publish(self, files):
        for name, text in files.items():
            path = self.hub.folder / MODEL / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def pretend_vllm(self, version):
        metadata = self.folder / f"python/vllm-{version}.dist-info/METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: vllm\nVersion: {version}\n")

    def python(self, *words, program=PYTHON, **env):
        return subprocess.run(
            [program, *words], env=self.env | env, cwd=self.folder, text=True, capture_output=True
        )

    def download(self, status, *flags, model=MODEL, **env):
        done = self.python(SCRIPT, model, *flags, **env)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    def cached(self, cache=None, revision="main"):
        repository = (cache or self.cache) / "models--acme--tiny"
        snapshot = repository / "snapshots" / (repository / "refs" / revision).read_text()
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return {str(path.relative_to(snapshot)): path.read_text() for path in files}


@pytest.fixture
def site(tmp_path):
    with MockHub(tmp_path / "repositories") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield Site(tmp_path, hub)
        hub.shutdown()


def test_each_needed_byte_is_fetched_once(site):
    code = {"modeling_tiny.py": '# x\n""">>> A.from_pretrained("a/b")"""', "1_Pooling/c.json": "[]"}
    spare = {"original/consolidated.00.pth": "x", "onnx/model.onnx": "y", "README.md": "z"}
    needed = SHARDED | code
    site.publish(needed | spare | BIN | {"model.safetensors": "not in the index"})
    lines = site.download(0).splitlines()
    assert lines == [f"slurm-vllm: downloading {n}/7" for n in range(8)]
    assert site.cached() == needed
    site.download(0)
    assert site.hub.counts()["files"] == {f"{MODEL}/{n}": len(t) for n, t in needed.items()}


@pytest.mark.parametrize(
    ("vllm", "load_format", "published", "weights", "status"),
    [
        ("0.32.0", "auto", BIN | {"training_args.bin": "no"}, BIN, 0),
        ("0.32.0", "auto", SHARDED | MISTRAL, MISTRAL, 0),
        ("0.11.2", "auto", SHARDED | MISTRAL, SHARDED, 0),
        ("0.11.2", "mistral", SHARDED | MISTRAL, MISTRAL, 0),
        ("0.32.0", "npcache", SHARDED | BIN, BIN, 0),
        ("0.32.0", "dummy", SHARDED, {}, 0),
        ("0.32.0", "dummy", MISTRAL, {}, 3),
    ],
)
def test_one_format_is_fetched_as_vllm_picks(site, vllm, load_format, published, weights, status):
    site.pretend_vllm(vllm)
    site.publish(SIDE | published)
    site.download(status, "--load-format", load_format)
    assert site.cached() == SIDE | weights


@pytest.mark.parametrize(("vllm", "status"), [("0.8.5.post1", 0), ("0.10.2", 3)])
def test_download_dir_gets_the_weights(site, vllm, status):
    site.pretend_vllm(vllm)
    site.publish(SHARDED)
    site.download(status, "--download-dir", "weights", "--revision", "v1")
    assert site.cached(revision="v1") == SIDE
    assert site.cached(site.folder / "weights", "v1") == SHARDS | INDEX | {"config.json": "{}"}


@pytest.mark.parametrize(
    ("status", "match"), [(429, "/api/models"), (503, "/api/models"), (429, "00002-of")]
)
def test_a_busy_hub_is_waited_for(site, status, match):
    site.publish(SHARDED)
    site.hub.refusal = {"status": status, "times": 1, "match": match, "retry_after": 2}
    output = site.download(0)
    # New clients wait by themselves for a file.
    assert match != "/api/models" or f"answered {status}; trying again in 2 s" in output
    assert site.hub.counts()["refused"] == 1
    assert site.cached() == SHARDED


def test_a_wait_of_an_hour_is_not_made(site):
    site.hub.refusal = {"status": 429, "retry_after": 3600}
    assert "answered 429" in site.download(3)


def test_a_gated_model_needs_its_token(site):
    site.publish(SHARDED | {".gated": "hf_right"})
    output = site.download(1, HF_TOKEN="hf_wrong")
    assert "is gated" in output.splitlines()[-1] and "hf_wrong" not in output
    assert "hf_right" not in site.download(0, HF_TOKEN="hf_right")
    assert site.cached() == SHARDED


def test_what_is_not_on_the_hub_fails_in_one_line(site):
    site.publish(SHARDED)
    (line,) = site.download(1, model="acme/tinny").splitlines()
    assert "acme/tinny is neither a folder here nor a model on the hub" in line
    (line,) = site.download(1, "--revision", "v2").splitlines()
    assert "has no revision v2" in line


def test_a_failed_update_leaves_the_cached_model_in_use(site):
    site.publish(SHARDED)
    site.download(0)
    site.publish({"model-00002-of-00002.safetensors": "newer"})
    site.hub.refusal = {"status": 401, "match": "00002-of"}
    site.download(3)
    assert site.cached() == SHARDED
    site.hub.refusal = {}
    site.download(0)
    assert site.cached()["model-00002-of-00002.safetensors"] == "newer"


@pytest.mark.parametrize(
    ("files", "need"),
    [
        (SIDE | {"config.json": '{"auto_map": {"AutoModel": "b/code--m.M"}}'}, "b/code"),
        (SIDE | {"tokenizer_config.json": '{"auto_map": {"T": ["b/tok--t.T", null]}}'}, "b/tok"),
        (SIDE | {"config.json": '{"audio_model_id": "b/ears"}'}, "b/ears"),
        (SIDE | {"m.py": 'eyes = Tower.from_pretrained("b/eyes")'}, "a repository that m.py"),
        (SIDE | {"2_Dense/model.safetensors": "head"}, "2_Dense/model.safetensors"),
        ({"config.json": '{"_name_or_path": "b/origin"}'}, "a tokenizer"),
    ],
)
def test_a_model_that_needs_more_is_fetched_but_stays_online(site, files, need):
    site.publish(files | BIN)
    assert f"may also need {need}" in site.download(3)
    assert BIN.items() <= site.cached().items()


def test_anything_else_leaves_the_ranks_to_themselves(site):
    site.publish(SHARDED)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.download(3, HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    site.download(3, HF_HUB_OFFLINE="1")
    site.download(3, "--load-format", "tensorizer")
    site.download(3, "--no-such-flag")
    site.download(3, model=str(site.folder))
    bare = site.python("-S", SCRIPT, MODEL)
    assert bare.returncode == 3 and "no huggingface_hub" in bare.stdout
    assert site.hub.counts()["requests"] == 0
    (site.folder / "file").touch()
    site.download(3, HF_HUB_CACHE=str(site.folder / "file/cache"))


LOAD_OFFLINE = """
import json, os, sys
from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.tokenizers import get_tokenizer

config = EngineArgs(model=sys.argv[1]).create_model_config()
tokenizer = get_tokenizer(config.tokenizer)
chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
files = DefaultModelLoader(LoadConfig())._prepare_weights(config.model, None, None, True, None)[1]
print(json.dumps([config.architectures, chat, [os.path.getsize(file) for file in files]]))
"""


def test_real_vllm_then_finds_everything_offline(site):
    name = "models--" + engines.CHAT_MODEL.replace("/", "--")
    (snapshot,) = (CACHE / "huggingface/hub" / name / "snapshots").iterdir()
    site.publish(BIN)
    for file in snapshot.iterdir():
        (site.hub.folder / MODEL / file.name).symlink_to(file)
    site.download(0)
    before = site.hub.counts()
    env = engines.real_vllm_environment() | site.env | {"PATH": os.environ["PATH"]}
    done = site.python("-c", LOAD_OFFLINE, MODEL, program=engines.REAL_VLLM / "bin/python", **env)
    assert done.returncode == 0, done.stdout + done.stderr
    architectures, chat, sizes = json.loads(done.stdout.splitlines()[-1])
    assert architectures == ["LlamaForCausalLM"]
    assert "<|im_start|>user\nHi" in chat
    assert sizes == [(snapshot / "model.safetensors").stat().st_size]
    assert site.hub.counts() == before


def test_the_mock_runs_alone_and_is_steered_over_http(site):
    site.publish(SHARDED)
    command = [sys.executable, ROOT / "tests/harness/mock_hub.py", site.hub.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as hub:
        try:
            url = hub.stdout.readline().strip()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{url}/_refuse", b'{"status": 404, "times": 1, "match": "/api/models"}')
            site.download(1, HF_ENDPOINT=url)
            site.download(0, HF_ENDPOINT=url)
            counts = json.load(direct.open(f"{url}/_counts"))
        finally:
            hub.terminate()
    assert (counts["bytes"], counts["refused"]) == (sum(map(len, SHARDED.values())), 1)
