//! The file of `--config`, as people save it.

mod seeded;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use slurm_vllm_plan::vllm::config::Config;
use slurm_vllm_plan::vllm::flags::Flags;

const TP: &str = "tensor-parallel-size";
/// Entries that are none of ours; YAML 1.1 and 1.2 read the last two differently.
const FOREIGN: &[&str] = &[
    "max_model_len: 4096  # short\n",
    "chat-template: |\n  port: 1\n  {{ a }}\n",
    "speculative-config:\n  tensor-parallel-size: 3\n",
    "served-model-name:\n- a\n- 'b: c'\n",
    "enforce-eager: yes\n",
    "revision: 0123\n",
];

fn with_config(args: &str, text: &str) -> Flags {
    let mut flags = Flags::parse(&shell_words::split(&format!("{args} --config s.yaml")).unwrap());
    flags.set_config(Config::parse("s.yaml", text).unwrap());
    flags
}

#[test]
fn the_command_line_wins_and_then_the_last_entry() {
    let flags = with_config("m --port 1", "model: x\nport: 2\nhost: a\nhost: b\n");
    assert_eq!(flags.model(), Some("m"));
    assert_eq!((flags.value("port"), flags.value("host")), (Some("1"), Some("b")));
}

#[test]
fn a_repeated_key_takes_its_last_value_wherever_it_stands() {
    for text in [
        "\u{feff}port: 1\r\nhost: a\r\nport: 2\r\n",
        "{port: 1, host: a, port: 2}",
        "  port: 1\n  host: a\n  port: 2\n",
        "seed: &n 2\nport: 1\nport: *n\nhost: a\n",
        "hf-overrides: {b: 1, b: 2}\nport: !!int 2\nhost: a\n",
    ] {
        let flags = with_config("m", text);
        assert_eq!((flags.value("port"), flags.value("host")), (Some("2"), Some("a")), "{text}");
        let rest = with_config("m", &flags.without(&["port"], "").1.unwrap());
        assert_eq!((rest.value("port"), rest.value("host")), (None, Some("a")), "{text}");
    }
}

#[test]
fn switches_are_read_in_every_spelling() {
    let is_on =
        |word| with_config("m", &format!("enable-expert-parallel: {word}")).expert_parallel();
    assert_eq!(["true", "True", "TRUE", "yes", "On"].map(is_on), [true; 5]);
    assert_eq!(["false", "False", "FALSE", "no", "Off"].map(is_on), [false; 5]);
}

#[test]
fn a_file_in_flow_style_is_rewritten_too() {
    let flags = with_config("m", r#"{"tensor-parallel-size": 2, "port": 9}"#);
    let (args, text) = flags.without(&[TP], "copy.yaml");
    assert_eq!(args, ["m", "--config", "copy.yaml"]);
    let copy = with_config("m", &text.unwrap());
    assert_eq!((copy.value(TP), copy.value("port")), (None, Some("9")));
}

#[test]
fn what_is_no_map_or_too_large_is_refused_by_name() {
    let aliases = format!("a: &a [1]\nb: [{}]", "*a, ".repeat(99));
    for text in
        ["", "# port: 1\n", "- port", "--port 8000", "port: [1", &"- ".repeat(9999), &aliases]
    {
        assert!(
            Config::parse("s.yaml", text).unwrap_err().message.starts_with("cannot read s.yaml")
        );
    }
}

proptest! {
    #![proptest_config(seeded::config(256))]

    #[test]
    fn a_size_is_read_and_cut_out_leaving_the_rest_as_written(
        others in subsequence(FOREIGN, 1..=FOREIGN.len()).prop_shuffle(),
        at in any::<prop::sample::Index>(),
        key in select(&[TP, "tensor_parallel_size", "'tensor-parallel-size'", "tensor-par "][..]),
        value in select(&["4", "\"4\"", "4 # GPUs", "\n  4"][..]),
        start in select(&["", "---\n", "# a: b\n\n"][..]),
        mark in select(&["", "\u{feff}"][..]),
        line_end in select(&["\n", "\r\n", "\r"][..]),
    ) {
        let (before, after) = others.split_at(at.index(others.len() + 1));
        let text = format!("{mark}{start}{}{key}: {value}\n{}", before.concat(), after.concat());
        let flags = with_config("m", &text.replace('\n', line_end));
        prop_assert_eq!((flags.number(TP), flags.value("port")), (Ok(Some(4)), None));
        prop_assert_eq!(flags.without(&[TP], "").1, Some(format!("{start}{}", others.concat())));
        prop_assert_eq!(flags.without(&["port"], "").1, None);
    }

    #[test]
    fn any_text_is_refused_or_loses_the_dropped_flag(
        text in "(port: 1\n|host: |[ \n:#&*'\\[\\]{}|é-]|a){0,12}",
    ) {
        if Config::parse("s.yaml", &text).is_ok() {
            let rest = with_config("m", &text).without(&["port"], "").1.unwrap_or(text);
            prop_assert!(!with_config("m", &rest).has("port"));
        }
    }
}

#[test]
fn all_flags_are_listed_however_they_are_given() {
    let flags = with_config(
        "m -sc.model a/b --spec_model=c --tensor-par 2 -q fp8 --novel x y",
        "speculative_config: {model: d/e}\nenable-lora: false\nenforce-eager: true\n",
    );
    let all = flags.all().into_iter().map(|(name, words)| format!("{name}={}", words.join(",")));
    assert_eq!(
        all.collect::<Vec<_>>().join(" "),
        "speculative-config=d/e enforce-eager= sc=a/b spec-model=c tensor-parallel-size=2 \
         quantization=fp8 novel=x,y config=s.yaml"
    );
}

#[test]
fn only_a_connector_that_is_known_to_bear_it_gets_a_plain_request() {
    let takes = |args: &str, text| with_config(&format!("m {args}"), text).takes_plain_requests();
    let json = |connector, role| {
        format!(r#"--kv-transfer-config '{{"kv_connector": "{connector}", "kv_role": "{role}"}}'"#)
    };
    let none = "seed: 1";
    assert!(takes("--weight-transfer-config.backend nccl", none));
    assert!(takes(&json("NixlConnector", "kv_both"), none));
    assert!(!takes(&json("NixlConnector", "kv_consumer"), none));
    assert!(!takes(&json("P2pNcclConnector", "kv_both"), none));
    assert!(!takes(&json("Novel", "kv_both"), none));
    assert!(!takes("--kv_transfer_config.kv_connector=P2pNcclConnector", none));
    assert!(!takes("--ec-transfer-config.ec_role ec_producer", none));
    assert!(!takes("", "kv-transfer-config:\n  kv_connector: P2pNcclConnector\n"));
}

#[test]
fn every_way_to_offload_weights_counts() {
    let offloads = |args, text| with_config(args, text).offloads_weights();
    assert!(offloads("m --offload-group-size 4", "seed: 1"));
    assert!(offloads("m", "cpu_offload_gb: 2.5"));
    assert!(!offloads("m --cpu-offload-gb=0.0 --kv-offloading-size 8", "seed: 1"));
}
