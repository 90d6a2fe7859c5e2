//! Builds the preload hook, which the program carries inside it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    println!("cargo::rerun-if-changed=preload");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["preload/lib.rs", "--edition=2024", "--crate-type=cdylib", "--target"])
        .arg(variable("TARGET"));
    // With no C runtime it names no library and no symbol version, so it loads into any process.
    for setting in ["panic=abort", "opt-level=2", "lto", "strip=symbols", "link-arg=-nostdlib"] {
        rustc.args(["-C", setting]);
    }
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("catch.so"));
    assert!(rustc.status().expect("rustc runs").success(), "cannot build preload/lib.rs");
}
