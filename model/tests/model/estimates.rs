use serde_json::json;
use slurm_vllm_model::Model;

use crate::zoo::*;

fn assert_near(what: &str, found: Option<u64>, billions: f64, tolerance: f64) {
    let ratio = found.unwrap() as f64 / (billions * 1e9);
    assert!((ratio - 1.0).abs() < tolerance, "{what}: {found:?} against {billions} billion");
}

#[test]
fn parameters_are_within_two_percent_of_the_published_counts() {
    let qwen3 = json!({"num_experts": 128, "moe_intermediate_size": 1536, "head_dim": 128});
    let qwen2 = json!({
        "num_experts": 60, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
    });
    let llama4 = |experts: u32, step: u32| {
        let more = json!({
            "num_local_experts": experts, "interleave_moe_layer_step": step,
            "intermediate_size_mlp": 16384, "head_dim": 128,
        });
        let text = with(shape("llama4_text", [48, 5120, 8192, 40, 8, 202048]), more);
        json!({"model_type": "llama4", "text_config": text})
    };
    let distilgpt2 = json!({
        "model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 6, "n_inner": null,
        "n_positions": 1024, "vocab_size": 50257,
    });
    let mistral_params = json!({
        "dim": 4096, "n_layers": 32, "head_dim": 128, "hidden_dim": 14336, "n_heads": 32,
        "n_kv_heads": 8, "vocab_size": 32768,
    });
    let mixtral_params = with(mistral_params.clone(), json!({"moe": {"num_experts": 8}}));
    let falcon = json!({
        "model_type": "falcon", "hidden_size": 4544, "num_attention_heads": 71,
        "num_hidden_layers": 32, "multi_query": true, "vocab_size": 65024,
    });
    let gemma = with(shape("gemma2", [42, 3584, 14336, 16, 8, 256000]), json!({"head_dim": 256}));
    for (name, config, billions) in [
        ("Llama 3.1 405B", llama_405b(), 405.85),
        ("Llama 3.1 70B", llama_70b(), 70.55),
        ("Llama 3.1 8B", llama_8b(), 8.03),
        ("SmolLM2", smollm2(), 0.1345),
        ("Qwen2.5 72B", shape("qwen2", [80, 8192, 29568, 64, 8, 152064]), 72.7),
        ("Gemma 2 9B", gemma, 9.24),
        ("DistilGPT2", distilgpt2, 0.0819),
        ("Falcon 7B", falcon, 6.92),
        ("Mistral 7B", mistral_params, 7.25),
        ("Mixtral", mixtral(), 46.7),
        ("Mixtral's params.json", mixtral_params, 46.7),
        ("Qwen1.5 MoE", with(shape("qwen2_moe", [24, 2048, 5632, 16, 16, 151936]), qwen2), 14.3),
        ("Qwen3 235B", with(shape("qwen3_moe", [94, 4096, 12288, 64, 4, 151936]), qwen3), 235.0),
        ("DeepSeek V3", deepseek_v3(), 671.0),
        ("gpt-oss 120B", gpt_oss_120b(), 116.83),
        ("Llama 4 Scout", llama4(16, 1), 109.0),
        ("Llama 4 Maverick", llama4(128, 2), 402.0),
    ] {
        assert_near(name, model(&config).parameters, billions, 0.02);
    }
}

#[test]
fn bytes_follow_the_quantization() {
    let bytes = |scheme| model(&with(llama_70b(), json!({"quantization_config": scheme})));
    let groups = json!({"config_groups": {"group_0": {"weights": {"num_bits": 8}}}});
    assert_near("BF16", bytes(json!(null)).weight_bytes, 141.1, 0.02);
    assert_near("W8A8", bytes(groups).weight_bytes, 72.7, 0.02);
    // Scales and zero points are not counted.
    assert_near("AWQ", bytes(json!({"quant_method": "awq", "bits": 4})).weight_bytes, 39.8, 0.04);
    assert_near("MXFP4", model(&gpt_oss_120b()).weight_bytes, 65.3, 0.02);
    assert_eq!(bytes(json!({"quant_method": "novel"})).weight_bytes, None);
}

#[test]
fn pythons_json_is_read_and_broken_json_is_named() {
    let text = "\u{feff}{\r\n\"limit\": [0.0, Infinity], \"x\": NaN,\r\n\"n_head\": 12}\r\n";
    assert_eq!(Model::from_config("M", text).unwrap().heads, Some(12));
    for broken in ["", "{\"n_head\": 12", "[]"] {
        assert!(Model::from_config("M", broken).unwrap_err().contains("configuration of M"));
    }
}

#[test]
fn a_sparse_text_config_borrows_no_heads_from_outside() {
    let config = json!({"num_attention_heads": 7, "text_config": {"hidden_size": 2560}});
    assert_eq!((model(&config).heads, model(&config).parameters), (None, None));
}
