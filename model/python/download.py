"""Fetches what vLLM needs of a hub model, once, so that every rank can start offline.

    python download.py MODEL [--revision R] [--download-dir D] [--load-format F]

It runs in the engine's own Python, with whatever huggingface_hub is there. Exit status:

    0  everything is cached, and HF_HUB_OFFLINE=1 is safe wherever this cache is seen
    1  the model cannot be had; the last line says why
    3  not done, or offline would not be safe: start the ranks as if this had not run
"""

from __future__ import annotations

import argparse
import email.utils
import fnmatch
import importlib
import json
import os
import random
import re
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Callable, Iterator

DONE, FAILED, STAY_ONLINE = 0, 1, 3
ATTEMPTS = 7
LONGEST_WAIT = 330.0  # the hub counts requests in windows of five minutes
LARGEST_SIDE_FILE = 200 << 20

# The first vLLM that does each.
OFFLINE_READS_DEFAULT_CACHE = (0, 10, 2)
PREFERS_MISTRAL_FORMAT = (0, 12)
ACCEPTS_PARTIAL_SNAPSHOT = (0, 25)

MISTRAL = "consolidated*.safetensors"
INDEXES = {
    "*.safetensors": "model.safetensors.index.json",
    MISTRAL: "consolidated.safetensors.index.json",
}
PATTERNS = {
    "auto": ["*.safetensors", "*.bin", "*.pt"],
    "hf": ["*.safetensors", "*.bin", "*.pt"],
    "bitsandbytes": ["*.safetensors", "*.bin", "*.pt"],
    "safetensors": ["*.safetensors"],
    "fastsafetensors": ["*.safetensors"],
    "instanttensor": ["*.safetensors"],
    "runai_streamer": ["*.safetensors"],
    "mistral": [MISTRAL],
    "pt": ["*.pt"],
    "npcache": ["*.bin"],
    "dummy": [],
}
TORCH_WEIGHTS = (".safetensors", ".bin", ".pt")
NEVER_READ = re.compile(
    r"^(original|onnx|openvino|coreml|metal|runs|checkpoint-\d+)/|(^|/)\."
    r"|(training_args|optimizer|scheduler|scaler)\.(bin|pt)$"
    r"|\.(pth|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite|mlmodel|nemo|zip|tar|gz"
    r"|md|pdf|ipynb|png|jpe?g|gif|svg|webp|mp[34]|wav|flac|parquet|arrow)$"
)
MAIN_WEIGHTS = re.compile(r"(pytorch_model|model|consolidated)([-.][^/]*)?\.(safetensors|bin|pt)")
TOKENIZER = re.compile(r"(tokenizer|tekken)\.json|vocab\.\w+|[^/]*\.(model(\.v\d+)?|tiktoken|spm)")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(--.+)?")
FETCHING_CODE = re.compile(
    r"""^[^>#\n]*(from_pretrained|_download)\(\s*(\w+=)?["'][\w.-]+/[\w.-]+["']""", re.MULTILINE
)


class StayOnline(Exception):
    """Why the ranks should use the hub themselves."""


def say(text: str) -> None:
    sys.stdout.write(f"slurm-vllm: {text}\n")
    sys.stdout.flush()


def vllm_version() -> tuple[int, ...]:
    """From its metadata, since importing vLLM takes seconds. One that is not known is new."""
    try:
        text = importlib.import_module("importlib.metadata").version("vllm")
    except ImportError:
        return (sys.maxsize,)
    version = tuple(int(part) for part in re.findall(r"\d+", text)[:3])
    # A build from a checkout without tags calls itself 0.1.dev.
    return version if version >= (0, 2) else (sys.maxsize,)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def kinds(error: BaseException) -> set[str]:
    """Class names, because the client's releases use three HTTP libraries."""
    return {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}


def response_of(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if response is not None), None)


def describe(error: BaseException) -> str:
    """Not the error's own text, which may hold a signed address."""
    response = response_of(error)
    if response is not None:
        return f"the hub answered {response.status_code}"
    reason = error.strerror if isinstance(error, OSError) else None
    return reason or type(error).__name__


def asked_wait(headers: Any) -> float:
    after = headers.get("Retry-After", "").strip()
    window = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    date = email.utils.parsedate_tz(after)
    if date:
        return email.utils.mktime_tz(date) - time.time()
    return float(after if after.isdecimal() else window.group(1) if window else 0)


def patiently(call: Callable[[], Any], reached: bool = True) -> Any:
    """Retries 429 and 5xx, and a lost connection to a hub that was `reached` before."""
    lost = {"ConnectionError", "ChunkedEncodingError", "Timeout", "TransportError"}
    for attempt in range(ATTEMPTS - 1):
        try:
            return call()
        except Exception as error:
            response = response_of(error)
            wait = 2**attempt * random.uniform(0.5, 1)
            if response is not None and (
                response.status_code == 429 or response.status_code >= 500
            ):
                wait = max(wait, asked_wait(response.headers))
            elif not (reached and kinds(error) & lost):
                raise
            if wait > LONGEST_WAIT:
                raise
            say(f"{describe(error)}; trying again in {wait:.0f} s")
            time.sleep(wait)
    return call()


def other_repositories(value: Any, key: str = "") -> Iterator[str]:
    """The hub ids in a configuration, such as `owner/name--module.Class` for remote code."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from other_repositories(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from other_repositories(inner, key)
    elif isinstance(value, str) and key != "_name_or_path" and HUB_ID.fullmatch(value):
        yield value.split("--")[0]


class Download:
    def __init__(self, hub: Any, options: argparse.Namespace) -> None:
        self.hub = hub
        self.model: str = options.model
        self.revision: str = options.revision
        self.load_format: str = options.load_format
        self.vllm = vllm_version()
        self.cache = Path(hub.constants.HF_HUB_CACHE).expanduser().resolve()
        self.weight_cache = Path(options.download_dir or self.cache).expanduser().resolve()

        def ask() -> Any:
            api = hub.HfApi()
            return api.model_info(
                self.model, revision=self.revision, files_metadata=True, timeout=15
            )

        info = patiently(ask, reached=False)
        self.commit: str = info.sha
        self.sizes: dict[str, int] = {file.rfilename: file.size or 0 for file in info.siblings}
        self.top = sorted(name for name in self.sizes if "/" not in name)
        self.mistral = self.vllm >= PREFERS_MISTRAL_FORMAT and fnmatch.filter(self.top, MISTRAL)

    def repository(self, cache: Path) -> Path:
        return cache / ("models--" + self.model.replace("/", "--"))

    def fetch(self, name: str, cache: Path) -> Path:
        # By commit, so that a branch that moves meanwhile cannot mix two models.
        place = {"revision": self.commit, "cache_dir": str(cache)}
        return Path(patiently(lambda: self.hub.hf_hub_download(self.model, name, **place)))

    def weights(self) -> list[str]:
        """One format, as vLLM picks it, with its index."""
        load_format = "mistral" if self.load_format == "auto" and self.mistral else self.load_format
        for pattern in PATTERNS[load_format]:
            names = [n for n in fnmatch.filter(self.top, pattern) if not NEVER_READ.search(n)]
            index = INDEXES.get(pattern, "")
            if names and index in self.sizes:
                listed = json.loads(self.fetch(index, self.weight_cache).read_bytes())["weight_map"]
                return [index, *sorted(set(listed.values()) or names)]
            if names:
                return names
        if load_format != "dummy":
            raise StayOnline(f"{self.model} has no weights in the format {load_format}")
        return []

    def side_files(self) -> list[str]:
        """Configurations, tokenizer, processors, templates and remote code, under any name."""
        return [
            name
            for name, size in sorted(self.sizes.items())
            if not name.endswith((*TORCH_WEIGHTS, ".index.json"))
            and not NEVER_READ.search(name)
            and size <= LARGEST_SIDE_FILE
        ]

    def fetch_all(self, files: list[tuple[str, Path]]) -> None:
        say(f"downloading 0/{len(files)}")
        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(self.fetch, name, cache) for name, cache in files]
            try:
                for count, future in enumerate(as_completed(futures), 1):
                    future.result()
                    say(f"downloading {count}/{len(files)}")
            finally:
                for future in futures:
                    future.cancel()

    def point_revision(self, cache: Path) -> None:
        """Done last: until the new snapshot is whole, other jobs go on finding the old one."""
        ref = self.repository(cache) / "refs" / self.revision
        if self.revision == self.commit or (ref.is_file() and ref.read_text() == self.commit):
            return
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = self.repository(cache) / f".ref-{uuid.uuid4().hex}"
        draft.write_text(self.commit)
        draft.replace(ref)

    def needs_beyond(self, snapshot: Path, side: list[str], weights: list[str]) -> Iterator[str]:
        """What vLLM may want that is not in the snapshot."""
        if not any(TOKENIZER.fullmatch(name) for name in side):
            yield "a tokenizer from elsewhere"
        for name in side:
            if name.endswith("config.json") and "/" not in name:
                config = json.loads((snapshot / name).read_bytes())
                named = config if name == "config.json" else config.get("auto_map")
                yield from (other for other in other_repositories(named) if other != self.model)
            elif name.endswith(".py") and FETCHING_CODE.search(
                (snapshot / name).read_text("utf-8", "replace")
            ):
                yield f"a repository that {name} names"
        for name in sorted(self.sizes.keys() - {*side, *weights}):
            spare = NEVER_READ.search(name) or MAIN_WEIGHTS.fullmatch(name)
            if not spare and not name.endswith(".index.json"):
                yield name
        if self.mistral and not fnmatch.filter(weights, MISTRAL):
            yield "the hub's list of files, to choose Mistral's format"

    def check_offline(self, side: list[str], weights: list[str]) -> None:
        snapshot = self.repository(self.cache) / "snapshots" / self.commit
        for need in self.needs_beyond(snapshot, side, weights):
            raise StayOnline(f"{self.model} may also need {need}")
        if self.vllm < OFFLINE_READS_DEFAULT_CACHE:
            return
        if weights and self.weight_cache != self.cache:
            raise StayOnline("offline, this vLLM would not look in --download-dir")
        # vLLM's own first call, which fails if the client knows of files that were left out.
        ignored = "*" if self.vllm >= ACCEPTS_PARTIAL_SNAPSHOT else None
        try:
            self.hub.snapshot_download(
                self.model, revision=self.revision, local_files_only=True, ignore_patterns=ignored
            )
        except OSError as error:
            raise StayOnline("offline, this vLLM wants every file of the repository") from error

    def run(self) -> None:
        if "config.json" not in self.top and "params.json" not in self.top:
            raise StayOnline(f"{self.model} has no config.json")
        side, weights = self.side_files(), self.weights()
        files = [(name, self.cache) for name in side]
        if weights and self.weight_cache != self.cache:
            # vLLM looks for quantization settings beside the weights.
            settings = (n for n in side if re.fullmatch(r"(config|params|\w*quant\w*)\.json", n))
            files += [(name, self.weight_cache) for name in settings]
        files += [(name, self.weight_cache) for name in weights]
        self.fetch_all(files)
        for cache in {cache for _, cache in files}:
            self.point_revision(cache)
        self.check_offline(side, weights)


def certain_failure(hub: Any, error: Exception, model: str, revision: str) -> str | None:
    messages = {
        "GatedRepoError": f"{model} is gated; accept its terms on the hub, and set HF_TOKEN to a "
        "token of that account",
        "RevisionNotFoundError": f"{model} has no revision {revision}; check --revision",
        "RepositoryNotFoundError": f"{model} is neither a folder here nor a model on the hub; "
        "check its spelling, or set HF_TOKEN if it is private",
    }
    message = next((text for kind, text in messages.items() if kind in kinds(error)), None)
    # When the hub refuses, its client falls back on the cache, so vLLM may yet start.
    if message and not any(
        isinstance(hub.try_to_load_from_cache(model, name, revision=revision), str)
        for name in ("config.json", "params.json")
    ):
        return message
    return None


def download(options: argparse.Namespace) -> int:
    modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    if modelscope or os.path.exists(options.model):
        raise StayOnline(f"{options.model} does not come from the hub")
    if options.load_format not in PATTERNS:
        raise StayOnline(f"the files of --load-format {options.load_format} are not known")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # The client's warnings repeat ours, with addresses.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError as error:
        raise StayOnline("this Python has no huggingface_hub") from error
    importlib.import_module("huggingface_hub.constants")
    try:
        Download(hub, options).run()
    except Exception as error:
        message = certain_failure(hub, error, options.model, options.revision)
        if not message:
            raise
        say(message)
        return FAILED
    return DONE


def main() -> int:
    parser = argparse.ArgumentParser(description="Fetch a hub model for vLLM.")
    parser.add_argument("model")
    parser.add_argument("--revision", default="main")
    parser.add_argument("--download-dir")
    parser.add_argument("--load-format", default="auto", type=str.lower)
    try:
        return download(parser.parse_args())
    except SystemExit:
        return STAY_ONLINE
    except StayOnline as reason:
        say(f"each rank will use the hub itself: {reason}")
    except Exception as error:
        say(f"each rank will use the hub itself: the download stopped ({describe(error)})")
    return STAY_ONLINE


if __name__ == "__main__":
    sys.exit(main())
