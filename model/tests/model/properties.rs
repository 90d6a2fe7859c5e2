use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use slurm_vllm_model::{Location, Model, Query, Use, advise, check, locate, parse_memory};

use crate::zoo::*;

/// A real configuration with a few of its values spoiled.
fn spoiled() -> impl Strategy<Value = Value> {
    let odd = prop_oneof![
        select(vec![json!(0), json!(-1), json!(u32::MAX), json!(1e300), json!("8"), json!([8])]),
        (1..200u32).prop_map(Value::from),
    ];
    let real = select(vec![llama_405b(), smollm2(), mixtral(), deepseek_v3(), gpt_oss_120b()]);
    (real, prop::collection::vec((any::<Index>(), odd), 0..4)).prop_map(|(mut config, changes)| {
        for (place, value) in changes {
            let fields = config.as_object_mut().unwrap();
            let place = place.index(fields.len());
            *fields.values_mut().nth(place).unwrap() = value;
        }
        config
    })
}

#[test]
fn what_is_not_a_memory_size_is_refused() {
    assert_eq!(parse_memory("81920MiB"), Ok(80 * GIB));
    assert_eq!(parse_memory("1.5g"), Ok(3 * GIB / 2));
    for text in ["", "G", "0", "-80G", "80X", "8 0", "1.2.3", "inf", "1e3", "81920"] {
        assert!(parse_memory(text).unwrap_err().contains("write it as 80G"), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_spelling_of_gigabytes_is_gib(count in 1..2000u64, unit in " ?([gG]([iI]?[bB])?)?") {
        prop_assert_eq!(parse_memory(&format!("{count}{unit}")), Ok(count * GIB));
    }

    #[test]
    fn memory_is_plausible_or_refused(text in "[0-9.]{0,22} ?[gmté]?\\PC?") {
        prop_assert!(parse_memory(&text).map_or(true, |b| (1 << 20..=4096 * GIB).contains(&b)));
    }

    #[test]
    fn a_cut_configuration_is_an_error(config in spoiled(), cut: Index) {
        let text = config.to_string();
        prop_assert!(Model::from_config("M", &text[..cut.index(text.len())]).is_err());
    }

    #[test]
    fn advice_passes_the_checks(config in spoiled(), gib in 1..300u64, gpus in 0..20u32) {
        let model = model(&config);
        if let Some(advice) = advise(&model, gib * GIB, gpus) {
            let gpu_memory_bytes = Some(gib * GIB);
            let usage = Use { tp: advice.tp, pp: advice.pp, gpu_memory_bytes, ..Use::default() };
            prop_assert!(advice.tp <= gpus);
            prop_assert_eq!(check(&model, &usage), vec![]);
        }
    }

    #[test]
    fn an_overridden_model_is_never_refused(
        config in spoiled(), tp: u32, pp in 0..300u32, instances in 0..3u32, memory: Option<u64>,
    ) {
        let base = Use { ep: true, overridden: true, ..Use::default() };
        let usage = Use { tp, pp, instances, gpu_memory_bytes: memory, ..base };
        for finding in check(&model(&config), &usage) {
            prop_assert!(matches!(finding, slurm_vllm_model::Finding::Warn(_)));
        }
    }

    #[test]
    fn nothing_is_found_in_an_empty_folder(
        model in "[a~é][-a_é/:$ ]{0,12}", cache in "[a~$][a/é${}]{0,8}",
    ) {
        let root = tempfile::tempdir().unwrap();
        let env = [("HF_HUB_CACHE".into(), cache), ("HF_HUB_OFFLINE".into(), "1".into())].into();
        let query =
            Query { model: &model, revision: None, download_dir: None, cwd: root.path(), env: &env };
        prop_assert!(matches!(locate(&query), Location::Missing(_) | Location::Unknown));
    }
}
