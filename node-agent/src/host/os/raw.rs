//! All of this program's `unsafe`: signal dispositions, forks, descriptors, and the process's own
//! command line and environment.

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{ForkResult, Pid, fork, setsid};
use slurm_vllm_control::ending::Exit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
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
pub fn die_of(fatal: i32) -> ! {
    crate::host::log::flush();
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
    // SAFETY: the default action is no handler, and the set is filled before it is read.
    unsafe {
        let mut only = std::mem::zeroed();
        libc::signal(fatal, libc::SIG_DFL);
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, fatal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
        libc::raise(fatal);
    }
    std::process::exit(128 + fatal)
}

pub enum Reaped {
    Child(Pid, Exit),
    NoneHasEnded,
    NoneIsLeft,
}

/// Collects one child that has ended. `nix` would lose one that a real-time signal killed.
pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: the call writes only to `status`.
    match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
        ..0 => Reaped::NoneIsLeft,
        0 => Reaped::NoneHasEnded,
        pid if libc::WIFSIGNALED(status) => {
            Reaped::Child(Pid::from_raw(pid), Exit::Signal(libc::WTERMSIG(status)))
        }
        pid => Reaped::Child(Pid::from_raw(pid), Exit::Status(libc::WEXITSTATUS(status))),
    }
}

/// Starts `command` with no signal blocked.
pub fn start_with_signals(command: &mut Command) {
    // SAFETY: `sigprocmask` is async-signal-safe, and nothing is allocated.
    unsafe {
        command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?));
    }
}

/// Starts `command` with the default action for signals that this process ignores.
pub fn start_hearing(command: &mut Command, signals: &'static [Signal]) {
    // SAFETY: `signal` is async-signal-safe, and the default action is no handler.
    unsafe {
        command.pre_exec(|| {
            Ok(signals.iter().try_for_each(|it| signal(*it, SigHandler::SigDfl).map(drop))?)
        });
    }
}

/// Starts `command` with none of the files that this process has inherited: whoever reads one of
/// the script's pipes would wait for it.
pub fn start_without_other_files(command: &mut Command) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    let others = Vec::from_iter(numbers.filter(|number| *number > 2));
    // SAFETY: `fcntl` is async-signal-safe, takes only numbers, and fails for one that is not open.
    unsafe {
        command.pre_exec(move || {
            others.iter().for_each(|it| _ = libc::fcntl(*it, libc::F_SETFD, libc::FD_CLOEXEC));
            Ok(())
        });
    }
}

/// Starts `command` in a session of its own, out of reach of the caller's group and terminal.
pub fn start_in_new_session(command: &mut Command) {
    // SAFETY: `setsid` is async-signal-safe.
    unsafe {
        command.pre_exec(|| Ok(setsid().map(drop)?));
    }
}

pub enum Side {
    /// With the new process's group. Its first member is left unreaped, so the id is not used again.
    Caller(Pid),
    Detached,
}

/// Goes on in two processes, of which the new one is nobody's child and has a session of its own.
/// Call it before any thread is started.
pub fn fork_detached() -> nix::Result<Side> {
    // SAFETY: there is no other thread, which could hold a lock that the copy then waits for.
    unsafe {
        if let ForkResult::Parent { child } = fork()? {
            waitid(Id::Pid(child), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)?;
            return Ok(Side::Caller(child));
        }
        setsid()?;
        if fork()?.is_parent() {
            libc::_exit(0);
        }
    }
    Ok(Side::Detached)
}

/// Shows `words` in `ps` in place of this process's arguments, as far as those leave room. Call it
/// once, before any thread is started.
pub fn set_command_line(words: &[&str]) {
    unsafe extern "C" {
        /// The C library's pointer to the first argument.
        static program_invocation_name: *mut u8;
    }
    let room: usize = std::env::args_os().map(|word| word.len() + 1).sum();
    let mut line = words.join("\0").into_bytes();
    line.truncate(room.saturating_sub(1));
    line.resize(room, 0);
    // SAFETY: the kernel has put the arguments end to end in `room` writable bytes, which no other
    // thread reads. They still end in a zero.
    unsafe { program_invocation_name.copy_from_nonoverlapping(line.as_ptr(), room) };
}

/// Has the kernel continue this process's group when `pipe` closes, should it be stopped then.
pub fn continue_on_close(pipe: BorrowedFd) {
    // Linux's own, which `libc` does not name.
    const F_SETSIG: i32 = 10;
    // SAFETY: the descriptor is open, and these commands take only numbers.
    unsafe {
        libc::fcntl(pipe.as_raw_fd(), libc::F_SETOWN, -libc::getpgrp());
        libc::fcntl(pipe.as_raw_fd(), F_SETSIG, libc::SIGCONT);
        libc::fcntl(pipe.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC);
    }
}

/// Starts `command` so that it is killed when the calling thread ends.
pub fn start_tied_to_caller(command: &mut Command) {
    // SAFETY: `prctl` is async-signal-safe.
    unsafe {
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
    }
}

/// Starts `command` with `signal` blocked, and has it sent when the calling thread ends.
pub fn start_told_of_callers_end(command: &mut Command, signal: Signal) {
    // SAFETY: `sigprocmask` and `prctl` are async-signal-safe.
    unsafe {
        command.pre_exec(move || {
            SigSet::from(signal).thread_block()?;
            Ok(nix::sys::prctl::set_pdeathsig(signal)?)
        });
    }
}

/// Makes `descriptor`, which this process has inherited and does not use, stand for `file`.
pub fn replace_descriptor(descriptor: i32, file: BorrowedFd) -> nix::Result<()> {
    // SAFETY: no value of this program owns the descriptor.
    nix::errno::Errno::result(unsafe { libc::dup2(file.as_raw_fd(), descriptor) }).map(drop)
}

/// A copy of a descriptor that this process has inherited.
pub fn duplicate(descriptor: i32) -> nix::Result<std::fs::File> {
    // SAFETY: the call fails for a descriptor that is not open, and else returns a new one.
    unsafe {
        let copy = nix::errno::Errno::result(libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3))?;
        Ok(FromRawFd::from_raw_fd(copy))
    }
}

/// Call it while no other thread can read a variable.
pub fn replace_environment(environment: &super::env::Environment) {
    use slurm_vllm_plan::text::to_os;
    let is_valid = |name: &str| !name.is_empty() && !name.contains(['=', '\0']);
    let valid = environment.iter().filter(|(name, value)| is_valid(name) && !value.contains('\0'));
    // SAFETY: the only other thread is the log's, which does not look at the environment.
    unsafe {
        libc::clearenv();
        valid.for_each(|(name, value)| std::env::set_var(to_os(name), to_os(value)));
    }
}

/// What has come over a Unix socket.
#[derive(Default)]
pub struct Received {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
    pub sender: Option<Pid>,
}

pub fn receive(socket: BorrowedFd) -> nix::Result<Received> {
    let (mut bytes, mut beside) = (vec![0; 1 << 16], nix::cmsg_space!([i32; 8], libc::ucred));
    let mut parts = [std::io::IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut beside), flags)?;
    let (mut received, length) = (Received::default(), message.bytes);
    for item in message.cmsgs()? {
        match item {
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
                let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
                received.descriptors.extend(numbers.into_iter().map(own));
            }
            ControlMessageOwned::ScmCredentials(it) => {
                received.sender = Some(Pid::from_raw(it.pid()))
            }
            _ => {}
        }
    }
    bytes.truncate(length);
    Ok(Received { bytes, ..received })
}

/// Sends any signal, real-time ones included, which `nix` has no names for.
pub fn send_signal(pid: Pid, number: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid.as_raw(), number) };
}
