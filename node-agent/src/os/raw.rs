//! All of this program's `unsafe`: signal dispositions, and the moment between fork and exec.

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Ignores signals, in this process and in those it starts.
pub fn ignore(signals: &[Signal]) {
    for ignored in signals {
        // SAFETY: no handler is installed, so no code runs in a signal's context.
        let _ = unsafe { signal(*ignored, SigHandler::SigIgn) };
    }
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: without a new action the call only fills the zeroed structure.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ends this process the way a child was ended.
pub fn die_of(fatal: Signal) -> ! {
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
    // SAFETY: the default action is no handler.
    let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
    let _ = SigSet::from(fatal).thread_unblock();
    let _ = nix::sys::signal::raise(fatal);
    std::process::exit(128 + fatal as i32)
}

/// Starts `command` with no signal blocked, and with `defaults` at their default action.
pub fn start_with_signals(command: &mut Command, defaults: &'static [Signal]) {
    // SAFETY: `signal` and `sigprocmask` are async-signal-safe, and nothing is allocated.
    unsafe {
        command.pre_exec(move || {
            for default in defaults {
                signal(*default, SigHandler::SigDfl)?;
            }
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
}

/// Starts `command` in a session of its own, out of reach of the caller's group and terminal.
pub fn start_in_new_session(command: &mut Command) {
    // SAFETY: `setsid` is async-signal-safe.
    unsafe {
        command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?));
    }
}

/// Starts `command` so that it is killed when the calling thread ends.
pub fn start_tied_to_caller(command: &mut Command) {
    // SAFETY: `prctl` is async-signal-safe.
    unsafe {
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
    }
}

/// Sends any signal, real-time ones included, which `nix` has no names for.
pub fn send_signal(pid: nix::unistd::Pid, number: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid.as_raw(), number) };
}
