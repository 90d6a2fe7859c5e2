//! Generates the plugin's bindings from the installed Slurm headers.

use std::path::PathBuf;

fn main() {
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../include/wrapper.h");
    println!("cargo::rerun-if-env-changed=SLURM_INCLUDE_DIR");
    // Every Slurm command loads the plugin; with the unwinder inside, that is one library less.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    let include = std::env::var("SLURM_INCLUDE_DIR").ok().map(|folder| format!("-I{folder}"));
    let bindings = bindgen::builder()
        .header(header)
        .clang_args(include)
        .allowlist_function("spank_(context|option_register|get_item|getenv|setenv|unsetenv)")
        .allowlist_function("slurm_error")
        .allowlist_var("SLURM_VERSION_NUMBER")
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .unwrap_or_else(|error| {
            panic!(
                "cannot read slurm/spank.h ({error}); install libslurm-dev or slurm-devel, \
                 or set SLURM_INCLUDE_DIR to the folder that holds slurm/"
            )
        });
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindings.write_to_file(out.join("slurm.rs")).expect("OUT_DIR is writable");
}
