//! The system call in which each thread of another process waits.

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use std::os::unix::fs::FileExt;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocked {
    /// It runs, waits for something else, or cannot be looked at.
    No,
    /// For a child's end, or for bytes from a pipe.
    OnOthers,
    /// In a sleep of this whole length.
    For(Duration),
    /// In a sleep of which this much is left.
    Until(Duration),
    /// For a signal, or for a lock with no time limit.
    Indefinitely,
}

pub fn threads(pid: Pid) -> Vec<Blocked> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let call = |thread: std::fs::DirEntry| {
        parse(pid, &std::fs::read_to_string(thread.path().join("syscall")).ok()?)
    };
    threads.map(|thread| call(thread).unwrap_or(Blocked::No)).collect()
}

/// `line` is the call's number and then its arguments, in hexadecimal.
fn parse(pid: Pid, line: &str) -> Option<Blocked> {
    let mut words = line.split_whitespace();
    let number: libc::c_long = words.next()?.parse().ok()?;
    let arguments: Vec<u64> =
        words.map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let [first, second, third, fourth, fifth, ..] = arguments[..] else { return None };
    let sleep = |address| match address {
        0 => Some(Blocked::Indefinitely),
        _ => time_at(pid, address).map(Blocked::For),
    };
    match number {
        libc::SYS_wait4 | libc::SYS_waitid => Some(Blocked::OnOthers),
        libc::SYS_read => {
            let source = std::fs::read_link(format!("/proc/{pid}/fd/{first}")).ok()?;
            source.to_str()?.starts_with("pipe:").then_some(Blocked::OnOthers)
        }
        libc::SYS_clock_nanosleep if second == libc::TIMER_ABSTIME as u64 => {
            let now = clock_gettime(ClockId::from_raw(first as libc::clockid_t)).ok()?;
            Some(Blocked::Until(time_at(pid, third)?.saturating_sub(now.into())))
        }
        libc::SYS_clock_nanosleep => sleep(third),
        libc::SYS_nanosleep => sleep(first),
        // With no descriptors, these are how older Pythons and Perl sleep.
        libc::SYS_pselect6 if first == 0 => sleep(fifth),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select if first == 0 => sleep(fifth),
        libc::SYS_ppoll if second == 0 => sleep(third),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => Some(Blocked::Indefinitely),
        libc::SYS_rt_sigsuspend => Some(Blocked::Indefinitely),
        libc::SYS_futex if fourth == 0 => Some(Blocked::Indefinitely),
        _ => None,
    }
}

/// The whole seconds of a `timespec` or a `timeval` in the process's memory.
fn time_at(pid: Pid, address: u64) -> Option<Duration> {
    let mut seconds = [0; 8];
    std::fs::File::open(format!("/proc/{pid}/mem"))
        .ok()?
        .read_exact_at(&mut seconds, address)
        .ok()?;
    Some(Duration::from_secs(u64::from_ne_bytes(seconds)))
}
