use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use slurm_vllm_warmup::cache::{Store, key, trim};

fn store(max_bytes: u64) -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("store");
    (folder, Store { root, max_bytes })
}

/// Writes into the folder of `writer`, and returns that folder.
fn write(store: &Store, writer: &str, name: &str, text: &str) -> PathBuf {
    let own = store.root.with_file_name(writer);
    fs::create_dir_all(own.join(name).parent().unwrap()).unwrap();
    fs::write(own.join(name), text).unwrap();
    own
}

fn age(path: &Path, seconds: u64) {
    let time = UNIX_EPOCH + Duration::from_secs(seconds);
    let times = fs::FileTimes::new().set_modified(time).set_accessed(time);
    File::open(path).unwrap().set_times(times).unwrap();
}

#[test]
fn a_seed_points_into_its_own_folder_and_holds_no_secret() {
    let (folder, store) = store(1 << 20);
    let [a, b] = ["a", "b"].map(|name| folder.path().join(name));
    let index = |own: &Path| format!("('key', '{}/graph')", own.display());
    let names = ["rank/vllm_compile_cache.py", "triton/__grp__kernel.json"];
    assert_eq!(store.seed("k", &a).unwrap(), 0);
    for name in names {
        write(&store, "a", name, &index(&a));
    }
    write(&store, "a", "rank/cache_key_factors.json", "hunter2");
    assert!(store.publish("k", &a).unwrap());
    let stored = store.root.join("k.generation");
    assert!(!String::from_utf8_lossy(&fs::read(&stored).unwrap()).contains("hunter2"));
    assert_eq!(stored.metadata().unwrap().permissions().mode() & 0o077, 0);

    assert!(store.seed("k", &b).unwrap() > 0);
    for name in names {
        assert_eq!(fs::read_to_string(b.join(name)).unwrap(), index(&b));
    }
    assert!(!store.publish("k", &b).unwrap());
    assert!(store.publish("k", &write(&store, "a", "more", "x")).unwrap());
    assert!(!store.publish("k", &b).unwrap(), "an idle writer must not undo another's work");
}

#[test]
fn the_bound_drops_the_least_recently_used_key_and_leftovers() {
    let (_folder, store) = store(25_000);
    let own = write(&store, "a", "graph", &"x".repeat(10_000));
    for (time, key) in [(1, "used"), (2, "unused")] {
        assert!(store.publish(key, &own).unwrap());
        age(&store.root.join(format!("{key}.generation")), time);
    }
    age(&write(&store, "store", "killed.partial", "").join("killed.partial"), 1);
    write(&store, "store", "live.partial", "");
    store.seed("used", &own).unwrap();
    assert!(store.publish("new", &own).unwrap());
    assert!(!store.publish("huge", &write(&store, "a", "big", &"x".repeat(25_000))).unwrap());
    let mut left: Vec<_> =
        fs::read_dir(&store.root).unwrap().map(|e| e.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["live.partial", "new.generation", "used.generation"]);
}

#[test]
fn a_damaged_or_shared_generation_seeds_nothing_and_is_replaced() {
    let (folder, store) = store(1 << 20);
    let (own, other) = (write(&store, "a", "graph", "x"), folder.path().join("b"));
    let faults: [fn(&File); 2] = [
        |file| file.set_len(600).unwrap(),
        |file| file.set_permissions(fs::Permissions::from_mode(0o666)).unwrap(),
    ];
    assert!(store.publish("k", &own).unwrap());
    for fault in faults {
        fault(&File::options().write(true).open(store.root.join("k.generation")).unwrap());
        assert!(store.seed("k", &other).is_err());
        assert_eq!(fs::read_dir(&other).unwrap().count(), 0);
        assert!(store.publish("k", &own).unwrap());
    }
}

#[test]
fn concurrent_writers_see_only_whole_generations() {
    let (_folder, store) = store(1 << 20);
    std::thread::scope(|scope| {
        for writer in ["a", "b", "c", "d"] {
            let store = &store;
            scope.spawn(move || {
                for round in 0..20 {
                    let text = format!("{writer}{round}").repeat(1000);
                    write(store, writer, "x/1", &text);
                    store.publish("k", &write(store, writer, "y/2", &text)).unwrap();
                    let own = store.root.with_file_name(format!("{writer}{round}"));
                    store.seed("k", &own).unwrap();
                    assert_eq!(
                        fs::read(own.join("x/1")).unwrap(),
                        fs::read(own.join("y/2")).unwrap()
                    );
                }
            });
        }
    });
}

#[test]
fn keys_depend_on_where_parts_end() {
    assert_ne!(key(&["ab", "c"]), key(&["a", "bc"]));
    // The start of BLAKE3's published hash of nothing.
    assert_eq!(key(&[]), "af1349b9f5f9a1a6a0404dea");
}

#[test]
fn trim_removes_the_oldest_bytecode_and_nothing_else() {
    let (folder, store) = store(0);
    let names = ["notes", "old/a.pyc", "new/b.pyc"];
    for (time, name) in (1..).zip(names) {
        age(&write(&store, "pyc", name, "12345").join(name), time);
    }
    let root = folder.path().join("pyc");
    trim(&root, 9);
    assert_eq!(
        ["notes", "old", "new/b.pyc"].map(|name| root.join(name).exists()),
        [true, false, true]
    );
}
