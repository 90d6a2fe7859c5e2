use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use slurm_vllm_model::{Finding, Location, Model, Query, Use, check, locate, weight_files};
use tempfile::tempdir;

use crate::zoo::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_CACHE", "cache"), ("HF_HUB_OFFLINE", "1")];
const ONLINE: &[(&str, &str)] = &[("HF_HUB_CACHE", "cache"), ("HF_HUB_OFFLINE", "0")];

fn write(path: PathBuf, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn index(folder: &Path, names: &[&str]) {
    let map: BTreeMap<_, _> = names.iter().map(|name| (name, name)).collect();
    write(folder.join("model.safetensors.index.json"), &json!({"weight_map": map}).to_string());
}

/// Puts `acme/tiny` in a cache.
fn cached(cache: &Path) -> PathBuf {
    let snapshot = cache.join("models--acme--tiny/snapshots").join(COMMIT);
    write(cache.join("models--acme--tiny/refs/main"), COMMIT);
    for name in ["config.json", "a.safetensors", "b.safetensors"] {
        write(snapshot.join(name), "{}");
    }
    index(&snapshot, &["a.safetensors", "b.safetensors"]);
    snapshot
}

fn variables(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn find(cwd: &Path, model: &str, env: &[(&str, &str)]) -> Location {
    locate(&Query { model, revision: None, download_dir: None, cwd, env: &variables(env) })
}

#[track_caller]
fn assert_missing(location: Location, part: &str) {
    assert!(matches!(&location, Location::Missing(text) if text.contains(part)), "{location:?}");
}

#[test]
fn a_local_folder_is_found_or_its_fault_is_named() {
    let root = tempdir().unwrap();
    let (cwd, llama) = (root.path(), root.path().join("models/Llama-8B"));
    write(llama.join("config.json"), "{}");
    write(cwd.join("lora/adapter_config.json"), "{}");
    let meant = format!("did you mean {}?", llama.display());
    assert_eq!(find(cwd, "models/Llama-8B", &[]), Location::Folder(llama));
    assert_missing(find(cwd, "./models/lama-8b", &[]), &meant);
    assert_missing(find(cwd, "./modles/Llama-8B/", &[]), &meant);
    assert_missing(find(cwd, "models/lama-8b", OFFLINE), &meant);
    assert_missing(find(cwd, "models", &[]), &meant);
    assert_missing(find(cwd, "./models/Qwen", &[]), "does not exist; check its spelling");
    assert_missing(find(cwd, "lora", &[]), "--lora-modules");
    assert_missing(find(cwd, "~/models/Llama-8B", &[]), "write the whole path");
    for id in ["a/b/c", "a b", "a--b", "acme/", "-a"] {
        assert_missing(find(cwd, id, &[]), "valid hub id");
    }
}

#[test]
fn a_closed_folder_is_named() {
    let root = tempdir().unwrap();
    let folder = root.path().join("closed");
    write(folder.join("config.json"), "{}");
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o000)).unwrap();
    let privileged = fs::read_dir(&folder).is_ok();
    let found = ["./closed", "./closed/inner"].map(|model| find(root.path(), model, &[]));
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
    if privileged {
        return eprintln!("skipped: no folder is closed to this user");
    }
    for location in found {
        assert_missing(location, "you may not read");
    }
}

#[test]
fn other_sources_are_not_judged() {
    let root = tempdir().unwrap();
    for model in ["s3://bucket/model", "./m.gguf", "acme/tiny-GGUF:Q4_K_M"] {
        assert_eq!(find(root.path(), model, OFFLINE), Location::Unknown);
    }
    assert_eq!(find(root.path(), "a/b", &[("VLLM_USE_MODELSCOPE", "True")]), Location::Unknown);
}

#[test]
fn each_cache_variable_beats_those_before_it() {
    let root = tempdir().unwrap();
    let home = root.path().join("home");
    let mut env = vec![("WORK", "work")];
    for (name, value, cache) in [
        ("HOME", home.to_str().unwrap(), "home/.cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "home/hf/hub"),
        ("HUGGINGFACE_HUB_CACHE", "$WORK/$UNSET", "work/$UNSET"),
        ("HF_HUB_CACHE", "${WORK}s", "works"),
    ] {
        env.push((name, value));
        assert_eq!(find(root.path(), "acme/tiny", &env), Location::Download);
        let snapshot = cached(&root.path().join(cache));
        assert_eq!(find(root.path(), "acme/tiny", &env), Location::Folder(snapshot));
    }
}

#[test]
fn a_snapshot_counts_only_when_it_is_whole() {
    let root = tempdir().unwrap();
    let cwd = root.path();
    assert_missing(find(cwd, "acme/tiny", OFFLINE), "`hf download acme/tiny`");
    let snapshot = cached(&cwd.join("cache"));
    assert_missing(find(cwd, "acme/tinny", OFFLINE), "did you mean acme/tiny?");
    fs::remove_file(snapshot.join("b.safetensors")).unwrap();
    symlink("purged", snapshot.join("b.safetensors")).unwrap();
    assert_eq!(find(cwd, "acme/tiny", ONLINE), Location::Download);
    assert_missing(find(cwd, "acme/tiny", OFFLINE), "lacks 1 of the weight files");

    for name in ["a.safetensors", "b.safetensors", "model.safetensors.index.json"] {
        fs::remove_file(snapshot.join(name)).unwrap();
    }
    assert_eq!(find(cwd, "acme/tiny", OFFLINE), Location::Unknown);
    write(snapshot.join("model-00001-of-00003.safetensors"), "");
    assert_missing(find(cwd, "acme/tiny", OFFLINE), "lacks 2 of");
}

#[test]
fn revision_and_download_dir_choose_the_snapshot() {
    let root = tempdir().unwrap();
    let whole = Location::Folder(cached(&root.path().join("weights")));
    let env = variables(ONLINE);
    let find = |revision, download_dir| {
        locate(&Query { model: "acme/tiny", revision, download_dir, cwd: root.path(), env: &env })
    };
    assert_eq!(find(None, Some("weights")), whole);
    assert_eq!(find(Some(COMMIT), Some("weights")), whole);
    assert_eq!(find(Some("v2"), Some("weights")), Location::Download);
    assert_eq!(find(None, None), Location::Download);
}

#[test]
fn one_format_is_listed_in_vllms_order() {
    let root = tempdir().unwrap();
    let add = |names: &[&str], expected: &[&str]| {
        names.iter().for_each(|name| write(root.path().join(name), name));
        let expected = expected.iter().map(|name| (root.path().join(name), name.len() as u64));
        assert_eq!(weight_files(root.path()), expected.collect::<Vec<_>>());
    };
    add(&["m.bin", "training_args.bin", "m.pt"], &["m.bin"]);
    add(
        &["10.safetensors", "9.safetensors", ".x.safetensors"],
        &["9.safetensors", "10.safetensors"],
    );
    index(root.path(), &["10.safetensors"]);
    add(&[], &["10.safetensors"]);
    add(&["consolidated.safetensors"], &["consolidated.safetensors"]);
}

fn read_with_file(config: &Value, bytes: u64) -> Model {
    let root = tempdir().unwrap();
    write(root.path().join("config.json"), &config.to_string());
    File::create(root.path().join("model.safetensors")).unwrap().set_len(bytes).unwrap();
    Model::read("M", root.path()).unwrap()
}

#[test]
fn file_sizes_beat_the_estimate_where_they_apply() {
    let bytes = |size| read_with_file(&smollm2(), size).weight_bytes;
    assert_eq!(bytes(300_000_000), Some(300_000_000));
    assert_eq!(bytes(540_000_000), Some(270_000_000), "32 bits are loaded as 16");
    assert_eq!(bytes(134), model(&smollm2()).weight_bytes, "a Git LFS pointer");

    let usage = Use { gpu_memory_bytes: Some(GIB / 4), ..Use::default() };
    assert!(matches!(check(&read_with_file(&json!({}), GIB), &usage)[..], [Finding::Warn(_)]));
}

#[test]
fn reading_is_bounded() {
    let root = tempdir().unwrap();
    let config = root.path().join("config.json");
    File::create(&config).unwrap().set_len(GIB).unwrap();
    assert!(Model::read("M", root.path()).unwrap_err().contains("longer than"));
    fs::remove_file(&config).unwrap();
    fs::create_dir(&config).unwrap();
    assert!(Model::read("M", root.path()).unwrap_err().contains("not a plain file"));
}
