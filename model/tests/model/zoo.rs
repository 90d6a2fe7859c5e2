//! The configurations of real models, cut down to what sizes them.

use serde_json::{Value, json};
use slurm_vllm_model::Model;

pub const GIB: u64 = 1 << 30;

pub fn model(config: &Value) -> Model {
    Model::from_config("M", &config.to_string()).unwrap()
}

pub fn with(mut config: Value, more: Value) -> Value {
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

pub fn shape(kind: &str, [layers, width, mlp, heads, kv_heads, vocabulary]: [u32; 6]) -> Value {
    json!({
        "model_type": kind, "num_hidden_layers": layers, "hidden_size": width,
        "intermediate_size": mlp, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary, "torch_dtype": "bfloat16",
    })
}

pub fn llama_405b() -> Value {
    shape("llama", [126, 16384, 53248, 128, 8, 128256])
}

pub fn llama_70b() -> Value {
    shape("llama", [80, 8192, 28672, 64, 8, 128256])
}

pub fn llama_8b() -> Value {
    shape("llama", [32, 4096, 14336, 32, 8, 128256])
}

pub fn smollm2() -> Value {
    with(shape("llama", [30, 576, 1536, 9, 3, 49152]), json!({"tie_word_embeddings": true}))
}

pub fn mixtral() -> Value {
    with(shape("mixtral", [32, 4096, 14336, 32, 8, 32000]), json!({"num_local_experts": 8}))
}

pub fn deepseek_v3() -> Value {
    let more = json!({
        "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3, "moe_layer_freq": 1, "kv_lora_rank": 512, "q_lora_rank": 1536,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "quantization_config": {"quant_method": "fp8"},
    });
    with(shape("deepseek_v3", [61, 7168, 18432, 128, 128, 129280]), more)
}

pub fn gpt_oss_120b() -> Value {
    let more = json!({
        "num_local_experts": 128, "head_dim": 64, "quantization_config": {"quant_method": "mxfp4"},
    });
    with(shape("gpt_oss", [36, 2880, 2880, 64, 8, 201088]), more)
}
