//! What lines of vLLM's output mean.

use proptest::prelude::*;
use slurm_vllm_plan::vllm::log::{Meaning, Stage, Weight, meaning, without_prefix};

const TAG: &str = "(EngineCore_DP1 pid=7) ERROR 01-02 03:04:05 [core.py:9] ";

fn weight(line: &str) -> Option<Weight> {
    match meaning(line) {
        Some(Meaning::Error { weight, .. }) => Some(weight),
        _ => None,
    }
}

#[test]
fn progress_is_read_from_the_bar() {
    let bar = "(Worker pid=3) Loading safetensors checkpoint shards:  30% Completed | 57/191 [01:00<02:20,  1.05s/it]";
    assert_eq!(meaning(bar), Some(Meaning::Stage(Stage::Loading(57, 191))));
    assert!(Stage::Loading(57, 191) < Stage::Compiling);
}

#[test]
fn a_cause_outweighs_what_follows_from_it() {
    assert_eq!(
        weight(&format!("{TAG}torch.OutOfMemoryError: CUDA out of memory.")),
        Some(Weight::Cause)
    );
    assert_eq!(weight(&format!("{TAG}NotImplementedError")), Some(Weight::Unknown));
    assert_eq!(
        weight("[rank1]: RuntimeError: Connection closed by peer [10.0.0.1]:9"),
        Some(Weight::Link)
    );
    assert_eq!(
        weight("RuntimeError: Engine core initialization failed. See root cause above."),
        Some(Weight::Wrapper)
    );
}

#[test]
fn a_flag_of_ours_is_not_blamed_on_the_user() {
    let fix = |flags| match meaning(&format!("vllm: error: unrecognized arguments: {flags}")) {
        Some(Meaning::Error { fix, .. }) => fix.unwrap(),
        other => panic!("{other:?}"),
    };
    assert!(fix("--uds /tmp/s/0.sock").contains("slurm-vllm added"));
    assert!(fix("--max-modle-len 8").starts_with("correct the flag"));
}

#[test]
fn code_in_a_traceback_and_chatter_are_no_errors() {
    assert_eq!(weight(&format!("{TAG}    raise OutOfMemoryError(message)")), None);
    assert_eq!(weight("INFO 01-02 [utils.py:1] prompt: 'what is CUDA out of memory?'"), None);
}

#[test]
fn prefixes_are_cut_with_their_colours() {
    assert_eq!(without_prefix(&format!("{TAG}ValueError: a [b] c")), "ValueError: a [b] c");
    assert_eq!(
        without_prefix("\x1b[0;36m(APIServer pid=1)\x1b[0;0m KeyError: 'x'"),
        "KeyError: 'x'"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_line_is_read_and_any_stage_fits_the_bar(line in "(\\(|\\)|pid=|ERROR|\\] |checkpoint shards|[0-9]{1,11}|/| |é|Error:){0,12}") {
        prop_assert!(line.contains(without_prefix(&line)));
        if let Some(Meaning::Stage(stage)) = meaning(&line) {
            prop_assert!((0.0..=1.0).contains(&stage.fraction()));
        }
    }
}
