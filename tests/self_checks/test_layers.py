"""Each rule of scripts/layers fails on a small workspace that breaks it, and on no other."""

import subprocess
import sys

import pytest

from harness.paths import ROOT

ROWS = ["cli", "submit", "wrapper", "service", "agent", "invocation", "channel", "host"]
B_NEEDS_A = "pub struct B(crate::a::A); pub fn make() {}"


@pytest.fixture
def check(tmp_path):
    """Gives the complaints about one crate with these files in `src`."""

    def run(crate, files, manifest=""):
        workspace = f"[workspace]\nmembers = ['{crate}']\n"
        workspace += "dependencies.shared = { path = 'gateway' }\ndependencies.serde = '1'"
        written = {"Cargo.toml": workspace, f"{crate}/Cargo.toml": manifest}
        written |= {f"{crate}/src/{name}": text for name, text in files.items()}
        for name, text in written.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-B", ROOT / "scripts/layers", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == (1 if done.stderr else 0)
        return done.stderr.splitlines()

    return run


def two_modules(a, root=""):
    return {"lib.rs": f"mod a; pub mod b; {root}", "a.rs": a, "b/mod.rs": B_NEEDS_A}


@pytest.mark.parametrize(
    ("a", "root"),
    [
        ("use crate::b::B;", ""),
        ("use crate::b;", ""),
        ("use super::b::*;", ""),
        ("use crate::{a::{self, A}, b::{self as other}};", ""),
        ("use {std::fmt, crate::b::B};", ""),
        ("fn f() { crate::b::make() }", ""),
        ("fn f() -> Vec<super::b::B> { use std::{fmt, io}; vec![] }", ""),
        ("mod inner { use super::super::b::B; }", ""),
        ("macro_rules! m { () => { $crate::b::make() } }", ""),
        ("use super::*; fn f() { b::make() }", ""),
        ("use crate as root; fn f() { root::b::make() }", ""),
        ("use crate::B;", "pub use b::B;"),
        ("use crate::Other;", "pub use self::b::{make, B as Other};"),
        ("use crate::B;", "pub use b::*;"),
        ("fn f<'a>(x: &'a str) { ('\"', '\\'', crate::b::make(), '\"'); }", ""),
        ("#[cfg(test)] use std::{fmt, io}; use crate::b::B;", ""),
        ("struct A { #[cfg(test)] count: u8, b: crate::b::B }", ""),
        ("#[cfg(not(test))] use crate::b::B;", ""),
    ],
)
def test_a_cycle_is_found_however_the_import_is_spelt(check, a, root):
    assert check("model", two_modules(f"\n{a}", root)) == [
        "model: import cycle a -> b -> a (model/src/a.rs:2, model/src/b/mod.rs:1)"
    ]


@pytest.mark.parametrize(
    "a",
    [
        "// crate::b::B\n/// [`crate::b::B`]",
        "/* /* nested */ crate::b::B */",
        'const S: &str = "\\" crate::b::B";',
        'const S: &str = r#"" crate::b::B "#;',
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "#[cfg(test)] mod in_a_file;",
        "#[cfg(test)] #[inline] fn f<X, Y>() { crate::b::make() }",
        "mod b { pub struct B; } use b::B; mod inner { use super::b::B; }",
        "use super::*; fn f(b: u8) -> u8 { b }",
        "use crate::Shared;",
    ],
)
def test_what_only_looks_like_a_cycle_passes(check, a):
    root = "pub struct Shared; pub fn run() { b::make() }"
    assert check("model", two_modules(a, root)) == []


@pytest.mark.parametrize(
    "root", ["use b::make; fn Go() { make() }", "struct Go; impl Go { fn f() { b::make() } }"]
)
def test_a_cycle_through_an_item_of_the_root_is_found(check, root):
    (complaint,) = check("model", two_modules("use crate::Go;", root))
    assert "import cycle a -> crate::Go -> b -> a" in complaint


def test_a_cycle_through_an_exported_macro_and_a_nested_file_is_found(check):
    files = {
        "main.rs": "mod a; mod b; mod c;",
        "a.rs": "mod deep;",
        "a/deep.rs": "use crate::shout;",
        "b.rs": "#[macro_export] macro_rules! shout { () => {} } use crate::c::C;",
        "c.rs": "use crate::a::A;",
    }
    (complaint,) = check("model", files)
    assert "import cycle a -> b -> c -> a (model/src/a/deep.rs:1, " in complaint


def node_agent(**sources):
    modules = dict.fromkeys(ROWS, "") | sources
    root = "".join(f"mod {name};" for name in modules) + "fn say() {}"
    return {"lib.rs": root} | {f"{name}.rs": text for name, text in modules.items()}


def test_a_row_may_import_from_any_row_below(check):
    files = node_agent(cli="use crate::{host, wrapper};", agent="use crate::channel::Message;")
    assert check("node-agent", files) == []


@pytest.mark.parametrize(
    ("source", "path", "target"),
    [("host", "cli::X", "cli"), ("service", "agent::X", "agent"), ("cli", "say", "crate::say")],
)
def test_a_row_may_not_import_from_itself_or_above(check, source, path, target):
    assert check("node-agent", node_agent(**{source: f"use crate::{path};"})) == [
        f"node-agent/src/{source}.rs:1: {source} imports {target}, which is not in a lower row"
    ]


def test_every_module_of_the_agent_needs_a_row(check):
    (complaint,) = check("node-agent", node_agent(extras=""))
    assert "the module extras is in no row" in complaint


@pytest.mark.parametrize(
    "manifest",
    [
        "[dependencies]\nrenamed = { path = '../gateway' }",
        "[dependencies]\nshared.workspace = true",
        "[build-dependencies]\nshared.workspace = true",
        "[target.'cfg(unix)'.dependencies]\nshared.workspace = true",
    ],
)
def test_a_crate_may_depend_only_on_those_in_its_list(check, manifest):
    assert check("control", {"lib.rs": ""}, manifest) == [
        "control/Cargo.toml: control may not depend on gateway"
    ]


def test_listed_foreign_and_test_dependencies_pass(check):
    manifest = "[dependencies]\nplan.path = '../plan'\nserde.workspace = true\nlibc = '0.2'\n"
    manifest += "[dev-dependencies]\nshared.workspace = true"
    assert check("control", {"lib.rs": ""}, manifest) == []


def test_a_new_crate_needs_a_list(check):
    (complaint,) = check("extras", {"lib.rs": ""})
    assert "does not say what this crate may depend on" in complaint


@pytest.mark.parametrize("crate", ["plan", "control"])
@pytest.mark.parametrize(
    ("source", "effect"),
    [
        ("use std::{fmt, fs};", "std::fs"),
        ("fn f() { ::std::env::args(); }", "std::env::args"),
        ("use std::process::Command;", "std::process::Command"),
        ("use std::thread::*;", "std::thread::*"),
        ("use std::net::{IpAddr, TcpStream};", "std::net::TcpStream"),
        ("use std::net; fn f(_: net::UdpSocket) {}", "std::net::UdpSocket"),
        ("use std::time::Instant as Clock; fn f() { Clock::now(); }", "std::time::Instant::now"),
        ("use std::time::*; fn f() { SystemTime::now(); }", "SystemTime::now"),
        ("fn f(then: Instant) { then.elapsed(); }", ".elapsed"),
        ("fn f() { tokio::spawn(g()); }", "tokio::spawn"),
    ],
)
def test_a_pure_crate_may_have_no_effect(check, crate, source, effect):
    assert check(crate, {"lib.rs": source}) == [
        f"{crate}/src/lib.rs:1: {crate} must be pure, but uses {effect}"
    ]


def test_a_pure_crate_may_hold_addresses_and_times(check):
    source = """
        use std::net::{IpAddr, SocketAddr};
        use std::time::{Duration, Instant};
        fn f(now: Instant, env: Env, took: Took) -> Duration { env.process(now); took.elapsed }
        #[cfg(test)]
        mod tests { fn seed() { std::env::var("SEED"); Instant::now(); } }
    """
    assert check("control", {"lib.rs": source}) == []
