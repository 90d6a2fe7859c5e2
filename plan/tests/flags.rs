//! vLLM's flags: ours are read however they are spelled, and the others are never changed.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::vllm::flags::Flags;

const TP: &str = "tensor-parallel-size";
/// Every flag of every release, one a line, with its short form in the fifth column.
const RELEASES: &str = include_str!("../../tests/standin/vllm/flags.txt");

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

fn parse(line: &str) -> Flags {
    Flags::parse(&words(line))
}

#[test]
fn no_flag_of_any_release_is_taken_for_another() {
    let rows = RELEASES.lines().filter(|row| row.starts_with("--"));
    let rows: Vec<Vec<&str>> = rows.map(|row| row.split_whitespace().collect()).collect();
    let names: Vec<&str> = rows.iter().map(|row| &row[0][2..]).collect();
    assert!(names.len() > 300);
    for row in &rows {
        let others: Vec<&str> =
            names.iter().copied().filter(|name| *name != &row[0][2..]).collect();
        for spelling in [row[0]].iter().chain(&row[4..]).filter(|_| row[0] != "--model") {
            let args = words(&format!("m {spelling} 1"));
            assert_eq!(Flags::parse(&args).without(&others, "").0, args);
        }
    }
}

#[test]
fn the_model_is_found_wherever_it_stands() {
    for line in [
        "m --served-model-name a b",
        "--port 1 m",
        "--max-model-len=9 m",
        "--max-model-len 9 m",
        "--enforce-eager m --max-model-len 9",
        "--model m",
        "--model=other m",
    ] {
        assert_eq!(parse(line).model(), Some("m"), "{line}");
    }
    assert_eq!(parse("--max-model-len 9 --served-model-name a b").model(), None);
}

#[test]
fn a_command_that_places_itself_passes() {
    for line in ["--headless", "-n2", "--nnodes=2", "-dpr 4", "--data_parallel_address a", "-h"] {
        assert!(parse(&format!("m {line}")).reason_to_pass().is_some(), "{line}");
    }
    assert_eq!(parse("m --nnodes 1 -dp 2 -qawq").reason_to_pass(), None);
}

#[test]
fn numbers_are_read_as_python_reads_them_or_refused_by_name() {
    assert_eq!(parse("m --port ' 8_000'").number("port"), Ok(Some(8000_u16)));
    for line in ["m --port", "m --port ''", "m --port 70000", "m --port 80.5", "m --port -tp 2"] {
        assert!(
            parse(line).number::<u16>("port").unwrap_err().message.contains("--port"),
            "{line}"
        );
    }
}

#[test]
fn switches_keys_and_the_config_follow_vllms_rules() {
    assert!(!parse("m -ep --no-enable-expert-parallel").expert_parallel());
    assert!(parse("m --no-enable-expert-parallel --enable_expert_parallel").expert_parallel());
    assert_eq!(parse("m --api-key a b --api_key=c --hf-token d").secrets(), words("a b c d"));
    assert_eq!(parse("--config s.yaml").config_path(), Some("s.yaml"));
    assert_eq!(parse("m --config=s.yaml").config_path(), None);
}

fn size() -> impl Strategy<Value = (Vec<String>, Option<u32>)> {
    let name =
        select(&["-tp", "--tensor-parallel-size", "--tensor_parallel-size", "--tensor-p"][..]);
    (name, select(&[" ", "="][..]), 1..99_u32)
        .prop_map(|(name, joint, size)| (words(&format!("{name}{joint}{size}")), Some(size)))
}

fn foreign() -> impl Strategy<Value = (Vec<String>, Option<u32>)> {
    let name = select(&["--max_model_len", "--speculative-config", "-cc.level", "--seed"][..]);
    let value = "|-1|\\{\"a\": \"--tensor-parallel-size=3\"\\}|[^-]{1,8}";
    (name, value, any::<bool>()).prop_map(|(name, value, joined)| {
        (if joined { vec![format!("{name}={value}")] } else { vec![name.into(), value] }, None)
    })
}

proptest! {
    #![proptest_config(seeded::config(256))]

    #[test]
    fn the_last_size_wins_and_only_sizes_are_dropped(
        parts in prop::collection::vec(prop_oneof![size(), foreign()], 0..8),
    ) {
        let line = |with_sizes: bool| {
            let kept = parts.iter().filter(|(_, size)| with_sizes || size.is_none());
            words("m").into_iter().chain(kept.flat_map(|(words, _)| words.clone())).collect::<Vec<_>>()
        };
        let flags = Flags::parse(&line(true));
        prop_assert_eq!(flags.number(TP), Ok(parts.iter().rev().find_map(|(_, size)| *size)));
        prop_assert_eq!(flags.without(&[TP], ""), (line(false), None));
    }

    #[test]
    fn with_nothing_dropped_any_words_come_back(
        rest in prop::collection::vec("-|--|-tp|--port|--api-key|-né|-?-?[^m]{0,5}", 0..8),
    ) {
        let args = [words("m"), rest].concat();
        prop_assert_eq!(Flags::parse(&args).without(&[], "").0, args);
    }
}
