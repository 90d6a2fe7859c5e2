use slurm_vllm_model::fetches_nothing;

#[test]
fn only_known_flags_and_numbers_let_the_ranks_go_offline() {
    let check = |flag: &str| {
        let words: Vec<&str> = flag.split(' ').collect();
        fetches_nothing(words[0], &words[1..])
    };
    for flag in ["max-model-len 8k", "enforce-eager", "served-model-name a/b", "novel-size 0.5"] {
        assert!(check(flag), "{flag}");
    }
    let others = ["sc {}", "spec-model gpt2", "tokenizer a/b", "code-revision 2", "enable-lora"];
    for flag in others.into_iter().chain(["novel-helper a/b", "novel-switch", "model-impl x"]) {
        assert!(!check(flag), "{flag}");
    }
}
