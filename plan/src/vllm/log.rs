//! What a line of vLLM's or Ray's output tells us.

use serde::{Deserialize, Serialize};
use std::fmt;

/// How far a start has come. Later stages compare greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Importing,
    Downloading,
    /// So many files of so many.
    Loading(u32, u32),
    Compiling,
    Capturing,
    Loaded,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Importing => f.write_str("importing"),
            Self::Downloading => f.write_str("downloading"),
            Self::Loading(_, 0) => f.write_str("loading"),
            Self::Loading(done, all) => write!(f, "loading {done}/{all}"),
            Self::Compiling => f.write_str("compiling"),
            Self::Capturing => f.write_str("capturing graphs"),
            Self::Loaded => f.write_str("loaded"),
        }
    }
}

impl Stage {
    /// A rough share of the whole start, for a bar.
    pub fn fraction(self) -> f64 {
        match self {
            Self::Importing => 0.0,
            Self::Downloading => 0.05,
            Self::Loading(done, all) => {
                0.1 + 0.6 * f64::from(done.min(all)) / f64::from(all.max(1))
            }
            Self::Compiling => 0.7,
            Self::Capturing => 0.85,
            Self::Loaded => 0.95,
        }
    }
}

/// How well an error line explains a failure. Better ones compare greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// It only says that something else failed first.
    Wrapper,
    /// A broken link, which is also what a dying peer causes.
    Link,
    Unknown,
    Cause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    Stage(Stage),
    /// Printed again and again while nothing happens.
    Waiting,
    /// Scripts take this line to mean that the endpoint answers.
    Listening,
    RayStarted,
    /// A headless node stopped waiting for its head, after vLLM's fixed five minutes.
    GaveUpOnHead,
    /// Python's own words for it may be about the API server's port. Those of ZeroMQ and PyTorch,
    /// and those of an engine or a worker, are about a port that the ranks use among themselves.
    PortTaken {
        may_be_endpoint: bool,
    },
    Error {
        weight: Weight,
        fix: Option<&'static str>,
    },
}

const NETWORK: &str = "if no rank failed before this one, name the network between the nodes with the iface option, and set NCCL_DEBUG=INFO to see more";

/// What a shape needs, and so a vLLM that could not be looked at is given.
const OUR_FLAGS: &[&str] =
    &[" --headless", " --uds ", " --nnodes ", " --data-parallel-rpc-port ", " --api-server-count "];
const LACKS_OUR_FLAG: &str = "this vLLM lacks a flag that slurm-vllm added for this shape; upgrade it, or run it from its own environment with no wrapper script, so that its flags can be read";

#[rustfmt::skip]
const CAUSES: &[(&[&str], &str)] = &[
    (&["is less than desired GPU memory utilization"],
        "something else uses this GPU; end it, or lower --gpu-memory-utilization"),
    (&["CUDA out of memory", "HIP out of memory", "XPU out of memory", "OutOfMemoryError"],
        "raise tp or pp, or lower --gpu-memory-utilization, --max-model-len or --max-num-seqs"),
    (&["No available memory for the cache blocks", "KV cache is needed, which is larger than"],
        "lower --max-model-len, raise --gpu-memory-utilization, or raise tp or pp"),
    (&["GatedRepoError", "gated repo", "is gated"],
        "accept the model's licence on the hub, and export HF_TOKEN in the job"),
    (&["Invalid repository ID or local directory", "RepositoryNotFoundError", "LocalEntryNotFoundError"],
        "check the model's name or path; if nodes have no internet, download it on the login node first"),
    (&["must be divisible by tensor parallel size"],
        "choose a tp that divides the model's attention heads, and use pp for the rest"),
    (&["Pipeline parallelism is not supported"], "use tp alone for this model"),
    (&["greater than the derived max_model_len"], "lower --max-model-len"),
    (&["are not supported for now"], "this vLLM does not know the model's architecture; upgrade vLLM"),
    (&["Number of experts in the model must be greater than 0"], "the model has no experts; drop expert parallel"),
    (&["larger than the number of available GPUs", "Failed to infer device type", "No CUDA GPUs are available"],
        "vLLM does not see the GPUs; check the driver on this node, and give a container --nv or --rocm"),
    (&["is not divisible by weight quantization block"],
        "the weights are cut finer than their FP8 blocks; lower tp, or for a model with experts use layout=replicas or ep"),
    (&["No space left on device", "Disk quota exceeded"],
        "free some space, or move HF_HOME, VLLM_CACHE_ROOT or TMPDIR; if the path is /dev/shm, ask for more memory"),
    (&["Too many open files"], "raise the hard limit on open files (ulimit -Hn) for jobs"),
    (&["error: unrecognized arguments", "error: argument ", "error: ambiguous option"],
        "correct the flag on the `vllm serve` command; `vllm serve --help` lists this release's flags"),
    (&["ModuleNotFoundError"], "install the package in the environment that the script uses"),
    (&["trust_remote_code=True"], "if you trust the model's code, add --trust-remote-code"),
];

const PORT_TAKEN: &[&str] = &["ddress already in use", "EADDRINUSE"];
const INTERNAL: &[&str] = &["ZMQError", "torch.distributed", "server socket", "(Engine", "(Worker"];
const LINKS: &[&str] = &[
    "NCCL error",
    "ncclSystemError",
    "ncclRemoteError",
    "connectFullMesh failed",
    "Connection closed by peer",
    "Connection reset by peer",
    "DistNetworkError",
    "DistStoreError",
    "Timed out waiting for engine",
];
const WRAPPERS: &[&str] = &[
    "Engine core initialization failed",
    "EngineCore failed to start",
    "WorkerProc failed to start",
    "WorkerProc initialization failed",
    "EngineCore encountered a",
    "died unexpectedly",
    "EngineDeadError",
    "Worker failed with error",
    "CancelledError",
];
const WAITING: &[&str] =
    &["Waiting for ", "No available shared memory broadcast block", "Failed to connect to GCS"];
const LISTENING: &[&str] = &[
    "Application startup complete",
    "Starting vLLM API server",
    "Starting vLLM server on",
    "Uvicorn running on",
    "Available routes are",
    "Started server process",
    "Route: /",
    "Waiting for application startup",
    "slurm-vllm: this instance takes work",
];
const STAGES: &[(&str, Stage)] = &[
    ("slurm-vllm: downloading", Stage::Downloading),
    ("Starting to load model", Stage::Loading(0, 0)),
    ("Loading weights took", Stage::Compiling),
    ("Model loading took", Stage::Compiling),
    ("Capturing CUDA graph", Stage::Capturing),
    ("init engine (profile", Stage::Loaded),
];

pub fn meaning(line: &str) -> Option<Meaning> {
    let has = |fragments: &[&str]| fragments.iter().any(|fragment| line.contains(fragment));
    let error = |weight, fix| Some(Meaning::Error { weight, fix });
    if has(LISTENING) {
        Some(Meaning::Listening)
    } else if line.contains("Ray runtime started.") {
        Some(Meaning::RayStarted)
    } else if let Some(stage) = stage(line) {
        Some(Meaning::Stage(stage))
    } else if has(WAITING) {
        Some(Meaning::Waiting)
    } else if has(&["INFO ", "INFO:", "DEBUG ", "WARNING "]) && !has(&["ERROR "]) {
        None
    } else if line.contains("Did not receive response from front-end") {
        Some(Meaning::GaveUpOnHead)
    } else if is_source_code(line) {
        None
    } else if line.contains("error: unrecognized arguments") && has(OUR_FLAGS) {
        error(Weight::Cause, Some(LACKS_OUR_FLAG))
    } else if has(PORT_TAKEN) {
        Some(Meaning::PortTaken { may_be_endpoint: !has(INTERNAL) })
    } else if let Some((_, fix)) = CAUSES.iter().find(|(fragments, _)| has(fragments)) {
        error(Weight::Cause, Some(*fix))
    } else if has(LINKS) {
        error(Weight::Link, Some(NETWORK))
    } else if has(WRAPPERS) {
        error(Weight::Wrapper, None)
    } else if exception_at(line).is_some() {
        error(Weight::Unknown, None)
    } else {
        None
    }
}

fn stage(line: &str) -> Option<Stage> {
    if line.contains("checkpoint shards") {
        let (done, all) = line.split([' ', '|']).find_map(|word| word.split_once('/'))?;
        return Some(Stage::Loading(done.parse().ok()?, all.parse().ok()?));
    }
    if line.contains(".safetensors:") && line.contains("%|") {
        return Some(Stage::Downloading);
    }
    STAGES.iter().find(|(fragment, _)| line.contains(fragment)).map(|(_, stage)| *stage)
}

/// A traceback shows the code that raises an error before the error itself.
fn is_source_code(line: &str) -> bool {
    let code = without_prefix(line);
    code.starts_with("  ")
        && ["raise ", "File \"", "except "].iter().any(|start| code.trim_start().starts_with(start))
}

/// Where `SomeError: …` or a bare `SomeError` starts.
fn exception_at(line: &str) -> Option<&str> {
    let text = without_prefix(line);
    let name = text.split(':').next()?;
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    (is_name && (name.ends_with("Error") || name.ends_with("Exception"))).then_some(text)
}

/// The line without `(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:6] `.
pub fn without_prefix(line: &str) -> &str {
    let mut text = line.trim_end();
    while let Some((tag, rest)) = text.split_once(')') {
        if !tag.contains("pid=") {
            break;
        }
        text = rest.strip_prefix("\x1b[0;0m").or(rest.strip_prefix("\x1b[0m")).unwrap_or(rest);
        text = text.strip_prefix(' ').unwrap_or(text);
    }
    let is_tagged =
        text.trim_start_matches("\x1b[31m").starts_with("ERROR") || text.starts_with("[rank");
    match text.split_once("] ").or(text.split_once("]: ")) {
        Some((_, rest)) if is_tagged => rest,
        _ => text,
    }
}
