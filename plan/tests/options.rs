//! The options and their values.

mod seeded;

use proptest::prelude::*;
use proptest::sample::select;
use slurm_vllm_plan::network::{self, Iface, Interface};
use slurm_vllm_plan::options::{Options, TABLE};
use slurm_vllm_plan::text;
use slurm_vllm_plan::values::{self, NodeChoice};
use std::net::Ipv4Addr;
use std::time::Duration;

fn settings() -> impl Strategy<Value = Vec<(&'static str, String)>> {
    let value = prop_oneof![
        "[0-9]{1,22}",
        "[0-9]{1,3}(\\.[0-9]{1,12})?(ms|s|h|d)",
        "auto|ray|MP|640|dp|replicas|off|ib0|10\\.0\\.0\\.0/[0-9]{1,3}",
        r#"[-0-9:.,smhd/\[\] '"\\$=#\n]{0,12}"#,
        "\\PC{0,80}",
    ];
    let names: Vec<&str> = TABLE.iter().map(|spec| spec.name).collect();
    prop::collection::vec((select(names), value), 0..8)
}

proptest! {
    #![proptest_config(seeded::config(256))]

    #[test]
    fn any_value_is_refused_in_one_short_line_or_reads_back(settings in settings()) {
        let mut options = Options::default();
        for (name, value) in settings {
            let before = options.clone();
            if let Err(refusal) = options.set(name, &value) {
                prop_assert!(refusal.message.starts_with(&format!("--vllm-{name}")), "{refusal}");
                prop_assert!(refusal.message.len() < 1000 && !refusal.message.contains('\n'), "{refusal}");
                prop_assert_eq!(&options, &before);
            }
        }
        prop_assert_eq!(Options::decode(&options.encode())?, options);
    }

    #[test]
    fn every_spelling_of_a_duration_agrees(d in 0..300u64, h in 0..24u64, m in 0..60u64, s in 1..60u64) {
        let seconds = ((d * 24 + h) * 60 + m) * 60 + s;
        let duration = Duration::from_secs(seconds);
        for text in [
            format!("{d}-{h}:{m:02}:{s:02}"),
            format!("{}:{m}:{s}", d * 24 + h),
            format!("{}:{s}", seconds / 60),
            format!("{d}d{h}H {m} min {s} seconds"),
            format!("{seconds}s"),
        ] {
            prop_assert_eq!(values::duration(&text)?, duration, "{}", text);
        }
        let shown = values::duration(&values::show_duration(duration))?;
        prop_assert!(duration - shown < Duration::from_secs(60));
    }

    #[test]
    fn any_bytes_pass_through_text(bytes in prop::collection::vec(
        prop_oneof![any::<u8>().prop_map(|byte| vec![byte]), Just("\u{10ff80}".into())], 0..12,
    )) {
        let bytes = bytes.concat();
        prop_assert_eq!(text::to_bytes(&text::from_bytes(&bytes)), bytes);
    }

    #[test]
    fn a_network_matches_the_addresses_under_its_mask(network: u32, bit in 0..32u32, prefix in 0..=32u32) {
        let iface = Iface::parse(&format!("{}/{prefix}", Ipv4Addr::from(network)))?;
        prop_assert_eq!(&Iface::parse(&iface.to_string())?, &iface);
        let address = Ipv4Addr::from(network ^ (0x8000_0000 >> bit)).into();
        let interfaces = [Interface { name: "eth0".into(), address }];
        prop_assert_eq!(network::choose("n1", &interfaces, Some(&iface), None).is_ok(), bit >= prefix);
    }

    #[test]
    fn a_choice_of_positions_knows_its_extent(ranges in prop::collection::vec((0..6usize, 0..3usize), 1..4)) {
        let words: Vec<String> = ranges.iter().map(|(at, more)| format!("{at}-{}", at + more)).collect();
        let choice = NodeChoice::parse(&words.join(","))?;
        let expected: Vec<usize> =
            (0..8).filter(|n| ranges.iter().any(|(at, more)| (*at..=at + more).contains(n))).collect();
        let reach = expected[expected.len() - 1] + 1;
        prop_assert_eq!(choice.extent(), (expected.len() as u32, reach as u32));
        let nodes: Vec<usize> = (0..reach).collect();
        prop_assert_eq!(choice.choose(&nodes, |_| "n")?, expected);
        prop_assert!(choice.choose(&nodes[1..], |_| "n").is_err());
    }
}

#[test]
fn a_step_inherits_all_but_what_starts_first() {
    let job = Options::decode("tp=2 instances=8 model=m port=8000 args=-q").unwrap();
    let step = Options::decode("tp=4").unwrap().over(&job).unwrap();
    assert_eq!(step, Options::decode("tp=4 instances=8").unwrap());
}

#[test]
fn a_field_that_is_set_directly_is_passed_on() {
    let mut options = Options::decode("tp=2 backend=auto ep=").unwrap();
    (options.tp, options.ep) = (None, false);
    options.backend = Some(values::Backend::Mp);
    options.iface = Iface::parse("10.1.0.0/16").ok();
    options.command = Some(vec!["/my env/vllm".into()]);
    options.silence_timeout = Some(Duration::from_millis(1500));
    let expected = r#"backend=mp iface=10.1.0.0/16 "command='/my env/vllm'" silence-timeout=1.5s"#;
    assert_eq!(Options::decode(&options.encode()), Options::decode(expected));
}

#[test]
fn the_word_for_a_default_counts_as_given_and_beats_the_job() {
    let job = Options::decode("backend=ray idle-timeout=5m").unwrap();
    let typed = Options::decode("backend=auto idle-timeout=off").unwrap();
    assert!(!typed.is_empty());
    let step = Options::decode(&typed.over(&job).unwrap().encode()).unwrap();
    assert_eq!((step.backend, step.idle_timeout, step.is_empty()), (None, None, false));
}

#[test]
fn the_default_interface_is_the_one_in_use_and_loopback_comes_last() {
    let interfaces =
        [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth0", "10.0.0.1"), ("ib0", "10.1.0.1")]
            .map(|(name, address)| Interface {
                name: name.into(),
                address: address.parse().unwrap(),
            });
    let chosen = |in_use: &str| {
        network::choose("n1", &interfaces, None, in_use.parse().ok()).unwrap().name.as_str()
    };
    assert_eq!([chosen("10.1.0.1"), chosen("127.0.0.1"), chosen("")], ["ib0", "eth0", "eth0"]);
}

#[test]
fn a_range_is_read_as_people_write_it_and_refuses_what_cannot_come_and_go() {
    let checked = |given: &[(&str, &str)]| {
        let mut options = Options::default();
        given.iter().try_for_each(|(name, value)| options.set(name, value))?;
        options.check().map(|()| options.range().map(|range| (range.min, range.max)))
    };
    for text in ["0-4", " 0 - 4\r", "0–4"] {
        assert_eq!(checked(&[("instances", text)]).unwrap(), Some((0, 4)));
    }
    let range = ("instances", "1-4");
    for (given, advice) in [
        (&[("instances", "4-1")][..], "write the range as 1-4"),
        (&[("instances", "0-0")], "the most must be 1 or more"),
        (&[("instances", "1-")], "such as 4 or 0-4"),
        (&[range, ("ep", "")], "cannot go with --vllm-ep"),
        (&[range, ("layout", "dp")], "cannot go with --vllm-layout=dp"),
        (&[("extra-jobs", "-p gpu")], "needs a range"),
        (&[("name", "a/b")], "letters, digits, dots and dashes"),
    ] {
        let error = checked(given).unwrap_err().to_string();
        assert!(error.contains(advice), "{error}");
    }
}
