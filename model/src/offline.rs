//! Which of vLLM's flags are known not to make it fetch more than the model.
//!
//! Any other flag keeps the ranks online. That costs each a few questions to the hub, whereas a
//! wrong `HF_HUB_OFFLINE=1` stops the server.

/// Names, or with a dash at the end, their beginnings.
const PLAIN: &str = "
    model served-model-name revision download-dir load-format safetensors-load-strategy config
    trust-remote-code dtype kv-cache-dtype quantization seed max- block-size swap-space
    gpu-memory-utilization device- kv-cache-memory-bytes cpu-offload- offload-
    tensor-parallel-size pipeline-parallel-size data-parallel- distributed- all2all-backend
    enable-expert-parallel nnodes node-rank master- api-server-count
    host port uds api-key ssl- enable-ssl-refresh root-path allowed- allow-credentials
    uvicorn-log-level enable-log- shutdown-timeout disable- no-
    enforce-eager compilation-config cc async-scheduling enable-prefix-caching
    enable-chunked-prefill enable-sleep-mode limit-mm-per-prompt override-generation-config
    chat-template chat-template-content-format enable-auto-tool-choice tool-call-parser
    reasoning-parser";

/// `name` has no dashes in front, and `values` are the words after it.
pub fn fetches_nothing(name: &str, values: &[&str]) -> bool {
    let is_listed = PLAIN
        .split_whitespace()
        .any(|plain| name == plain || plain.ends_with('-') && name.starts_with(plain));
    // A number names no repository, though it may name a revision.
    let is_number = |value: &&str| value.parse::<f64>().is_ok();
    is_listed || !values.is_empty() && values.iter().all(is_number) && !name.contains("rev")
}
