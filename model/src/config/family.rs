//! The architectures whose layout is known, so that a count or a rule about them is sure.

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// Dense, with three matrices in each MLP.
    Gated,
    /// Dense, with two.
    Plain,
    Experts,
    /// Counted as if it were gated or had experts, which is a guess.
    Other,
}

impl Family {
    pub fn of(model_type: &str) -> Family {
        match model_type {
            "cohere" | "cohere2" | "exaone4" | "gemma" | "gemma2" | "gemma3_text" | "glm4"
            | "granite" | "internlm2" | "llama" | "ministral" | "ministral3" | "mistral"
            | "olmo" | "olmo2" | "olmo3" | "phi3" | "qwen2" | "qwen2_5_vl" | "qwen2_5_vl_text"
            | "qwen2_vl" | "qwen2_vl_text" | "qwen3" | "qwen3_vl_text" | "smollm3" => Family::Gated,
            "bert" | "bloom" | "falcon" | "gpt2" | "gpt_bigcode" | "gpt_neox" | "gptj"
            | "nemotron" | "opt" | "phi" | "roberta" | "starcoder2" | "xlm-roberta" => {
                Family::Plain
            }
            "deepseek_v2" | "deepseek_v3" | "deepseek_v32" | "glm4_moe" | "gpt_oss" | "kimi_k2"
            | "llama4_text" | "mixtral" | "olmoe" | "phimoe" | "qwen2_moe" | "qwen3_moe"
            | "qwen3_vl_moe_text" => Family::Experts,
            _ => Family::Other,
        }
    }
}

/// Whether the output layer shares the embeddings when the configuration does not say.
pub fn ties_embeddings(model_type: &str) -> bool {
    match Family::of(model_type) {
        Family::Plain => !matches!(model_type, "gpt_neox" | "gptj" | "nemotron" | "phi"),
        _ => ["gemma", "cohere", "smollm"].iter().any(|name| model_type.starts_with(name)),
    }
}
