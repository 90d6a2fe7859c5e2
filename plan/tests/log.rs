//! What lines of vLLM's output mean.

use proptest::prelude::*;
use slurm_vllm_plan::vllm::log::{Meaning, Stage, Weight, meaning, without_prefix};
use slurm_vllm_plan::vllm::news::News;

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

#[test]
fn only_pythons_own_bind_may_be_that_of_the_endpoint() {
    for (line, may_be_endpoint) in [
        ("(APIServer pid=1) OSError: [Errno 98] Address already in use", true),
        (&format!("{TAG}OSError: [Errno 98] Address already in use"), false),
        ("zmq.error.ZMQError: Address already in use (addr='tcp://10.0.0.1:43517')", false),
        ("torch.distributed.DistNetworkError: port: 29501, name: EADDRINUSE", false),
    ] {
        assert_eq!(meaning(line), Some(Meaning::PortTaken { may_be_endpoint }), "{line}");
    }
}

/// How many of 100 lines are news, with `#` standing for each line's number.
fn news_in(patterns: &[&str]) -> usize {
    let mut news = News::default();
    let lines = (0..100).map(|at| patterns[at % patterns.len()].replace('#', &at.to_string()));
    lines.filter(|line| news.is_in(line)).count()
}

#[test]
fn a_retry_line_is_news_once_whatever_its_numbers() {
    for line in [
        "Connection refused",
        "(Worker pid=#) WARNING 01-02 03:04:# [store.py:7] The store is away, sleeping for #.5 s",
        "2026/12/# 10:00:00 no route to 10.0.0.#, request 8f#a-beef",
        "Retrying in 8s [Retry #/1000].",
        "attempt #/1000 failed, #% of the limit",
        "Fetching 17 files:  30%|███   | 5/17 [00:#<02:20,  #.05s/it]",
    ] {
        assert_eq!(news_in(&[line]), 1, "{line}");
    }
    assert_eq!(news_in(&["Traceback (most recent call last):", "OSError: try # failed"]), 2);
}

#[test]
fn a_bar_that_moves_is_news_each_time() {
    for line in [
        "Loading safetensors checkpoint shards:  30% Completed | #/191 [01:00<02:20,  1.05s/it]",
        "model-00001-of-00004.safetensors:   1%|▏   | #.2M/4.98G [00:01<01:20, 61MB/s]",
        "Capturing CUDA graphs (decode, FULL): #%|██   |",
        "[#/300] nvcc -c kernel.cu",
    ] {
        assert_eq!(news_in(&[line]), 100, "{line}");
    }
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
