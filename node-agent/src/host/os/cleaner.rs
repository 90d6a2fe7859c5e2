//! Removes a folder when this process ends, whatever program it has become by then.

use super::private_dir::PrivateDir;
use super::{env, raw};
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::getppid;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

const NAME: &str = "slurm-cleaner";
/// Not an argument, since `pkill -f` would match words in the path.
const FOLDER: &str = "FOLDER";
const PARENT: &str = "PARENT";
const PARENT_ENDED: Signal = Signal::SIGTERM;

/// Call it on the main thread.
pub fn remove_at_exit(folder: PrivateDir) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).arg("clean").env_clear().current_dir("/");
    command.env(FOLDER, folder.path()).env(PARENT, std::process::id().to_string());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    raw::start_in_new_session(&mut command);
    raw::start_told_of_callers_end(&mut command, PARENT_ENDED);
    command.spawn().context("cannot start a process")?;
    std::mem::forget(folder);
    Ok(())
}

/// The cleaner's own process.
pub fn run() -> Result<i32> {
    let _ = nix::sys::prctl::set_name(c"slurm-cleaner");
    let folder = env::get(FOLDER).context("there is no folder to remove")?;
    while env::get(PARENT) == Some(getppid().to_string()) {
        SigSet::from(PARENT_ENDED).wait()?;
    }
    // Opening it checks that it is this user's private folder, and closing it removes it.
    PrivateDir::open(&env::path(&folder)).map(|_| 0)
}
