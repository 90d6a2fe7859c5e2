use serde_json::{Value, json};
use slurm_vllm_model::{Finding, OddBlocks, Use, advise, check, check_cut, needs_cut};

use crate::zoo::*;

/// The findings as lines, each behind its kind.
fn found(config: &Value, usage: Use) -> String {
    let line = |finding| match finding {
        Finding::Refuse(text) => format!("refuse: {text}"),
        Finding::Warn(text) => format!("warn: {text}"),
    };
    check(&model(config), &usage).into_iter().map(line).collect::<Vec<_>>().join("\n")
}

fn tp(tp: u32) -> Use {
    Use { tp, ..Use::default() }
}

fn on_80g(size: u32) -> Use {
    Use { gpu_memory_bytes: Some(80 * GIB), ..tp(size) }
}

#[track_caller]
fn assert_starts(text: String, start: &str) {
    assert!(text.starts_with(start), "{text:?}");
}

#[test]
fn tp_must_divide_the_heads() {
    assert_eq!(
        found(&smollm2(), tp(2)),
        "refuse: tp 2 does not divide the 9 attention heads of M; \
         use tp 1, 3 or 9, and pp or instances for more GPUs"
    );
    assert_eq!(found(&smollm2(), tp(3)), "");
    assert_starts(found(&smollm2(), Use { overridden: true, ..tp(2) }), "warn: tp 2");
}

#[test]
fn kv_heads_are_shared_out_or_copied() {
    let phi = |kind| shape(kind, [40, 5120, 17920, 40, 10, 100352]);
    assert_starts(found(&phi("phi3"), tp(4)), "refuse: tp 4 neither divides nor is a multiple");
    assert_starts(found(&phi("novel"), tp(4)), "warn: tp 4 neither");
    assert_eq!(found(&phi("phi3"), tp(20)), "");
}

#[test]
fn empty_stages_warn() {
    assert_starts(found(&smollm2(), Use { pp: 31, ..tp(1) }), "warn: pp 31 leaves stages empty");
    assert_eq!(found(&smollm2(), Use { pp: 30, ..tp(1) }), "");
}

#[test]
fn ep_needs_experts() {
    let ep = |config| found(&config, Use { ep: true, ..tp(1) });
    assert_starts(ep(llama_8b()), "refuse: ep needs a mixture-of-experts model");
    assert_starts(ep(json!({"model_type": "novel"})), "warn: ep needs");
    assert_eq!(ep(mixtral()), "");
    assert_eq!(ep(json!({"model_type": "mixtral"})), "");
    assert_eq!(ep(json!({"block_configs": [{"block_type": "moe"}]})), "");
}

#[test]
fn weights_that_do_not_fit_warn() {
    assert_eq!(
        found(&llama_405b(), on_80g(8)),
        "warn: the weights of M (about 810 GB) are unlikely to fit in 8 GPUs of 80 GB (tp 8 x pp 1); \
         raise tp x pp to 12 or more, or use a quantized model"
    );
    assert_eq!(found(&llama_405b(), Use { pp: 2, ..on_80g(8) }), "");
    assert_starts(found(&llama_405b(), Use { instances: 8, ..on_80g(8) }), "warn");
    assert_eq!(found(&llama_70b(), on_80g(2)), "");
    assert_starts(found(&llama_70b(), Use { dtype: Some("float32".into()), ..on_80g(2) }), "warn");
    let tight = Use { gpu_memory_bytes: Some(16 * GIB), ..tp(1) };
    assert!(found(&llama_8b(), tight).contains("little or no room for the KV cache"));
}

#[test]
fn offloading_and_quantizing_make_room() {
    let fp8 = |size| Use { quantization: Some("fp8".into()), ..on_80g(size) };
    assert_eq!(found(&llama_405b(), tp(1)), "");
    assert_eq!(found(&llama_405b(), Use { offloads: true, ..on_80g(8) }), "");
    assert_eq!(found(&llama_405b(), fp8(8)), "");
    assert_starts(found(&llama_405b(), fp8(2)), "warn");
}

#[test]
fn a_group_shares_out_its_experts() {
    let group = |instances, ep| found(&deepseek_v3(), Use { instances, ep, ..on_80g(1) });
    assert_starts(group(8, true), "warn");
    assert_eq!(group(16, true), "");
    assert_eq!(group(16, false), "");
}

#[test]
fn llama_405b_is_advised_two_nodes() {
    let advice = advise(&model(&llama_405b()), 80 * GIB, 8).unwrap();
    assert_eq!((advice.tp, advice.pp, advice.gpus), (8, 2, 16));
    assert_eq!(
        advice.text,
        "M has about 810 GB of weights; one instance fits 16 GPUs of 80 GB on 2 nodes, as tp 8 x pp 2"
    );
}

#[test]
fn advice_follows_the_node_and_the_heads() {
    let shape = |config, gib, gpus| advise(&model(&config), gib * GIB, gpus).map(|a| (a.tp, a.pp));
    assert_eq!(shape(llama_8b(), 24, 4), Some((1, 1)));
    assert_eq!(shape(llama_70b(), 80, 8), Some((4, 1)));
    assert_eq!(shape(llama_405b(), 80, 4), Some((4, 3)));
    assert_eq!(shape(deepseek_v3(), 141, 8), Some((8, 1)));
    assert_eq!(shape(with(llama_8b(), json!({"num_attention_heads": 7})), 16, 8), Some((1, 2)));
    assert_eq!(shape(llama_405b(), 1, 1), None);
    assert_eq!(shape(llama_8b(), 80, 0), None);
    assert_eq!(shape(json!({}), 80, 8), None);
}

fn qwen3_235b_fp8() -> Value {
    let more = json!({
        "num_experts": 128, "moe_intermediate_size": 1536, "head_dim": 128,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    });
    with(shape("qwen3_moe", [94, 4096, 12288, 64, 4, 151936]), more)
}

#[test]
fn experts_are_cut_only_into_whole_pieces() {
    use OddBlocks::{Fails, MayPad, Refines};
    let kind = |config: &Value, size, instances, odd_blocks| match check_cut(
        &model(config),
        &Use { instances, ..tp(size) },
        1,
        odd_blocks,
    ) {
        Some(Finding::Refuse(_)) => "refuse",
        Some(Finding::Warn(_)) => "warn",
        None => "",
    };
    for (size, instances, expected) in [
        (4, 3, ["", "", ""]),
        (4, 4, ["refuse", "warn", "warn"]),
        (4, 8, ["refuse", "refuse", "warn"]),
        (1, 5, ["refuse", "refuse", "refuse"]),
        (8, 1, ["", "", ""]),
    ] {
        let found =
            [Fails, Refines, MayPad].map(|odd| kind(&qwen3_235b_fp8(), size, instances, odd));
        assert_eq!(found, expected, "{size} x {instances}");
    }
    assert_eq!(kind(&mixtral(), 2, 3, Fails), "refuse");
    assert_eq!(kind(&mixtral(), 2, 7, Fails), "");
    assert_eq!(kind(&llama_8b(), 1, 5, Fails), "");
    let with_ep = Use { instances: 5, ep: true, ..tp(1) };
    assert_eq!(check_cut(&model(&mixtral()), &with_ep, 1, Fails), None);
}

#[test]
fn experts_need_cutting_only_where_an_instance_is_too_small() {
    let needs = |config: Value, usage| needs_cut(&model(&config), &Use { instances: 4, ..usage });
    assert!(needs(qwen3_235b_fp8(), on_80g(2)));
    assert!(!needs(qwen3_235b_fp8(), on_80g(4)) && !needs(qwen3_235b_fp8(), tp(2)));
    assert!(!needs(llama_405b(), on_80g(2)));
}
