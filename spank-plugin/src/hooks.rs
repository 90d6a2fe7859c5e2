//! The functions that Slurm calls. Each passes through the panic guard, and only dispatches.
//!
//! Hooks whose failure drains a node are not exported at all.

use crate::settings::Settings;
use crate::spank::{self, Context, Spank, in_client};
use crate::{Outcome, client, step, task};
use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

macro_rules! hook {
    ($name:ident, may_end: $may_end:expr, $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(spank: Spank, count: c_int, words: *mut *mut c_char) -> c_int {
            // SAFETY: Slurm passes `count` strings, which outlive the call.
            let settings = || Settings::new(unsafe { spank::strings(count, words) });
            guard($may_end, || $body(&spank, &settings()))
        }
    };
}

hook!(slurm_spank_init, may_end: in_client(), init);
hook!(slurm_spank_init_post_opt, may_end: in_client(), init_post_opt);
hook!(slurm_spank_local_user_init, may_end: false, step::created);
hook!(slurm_spank_task_init, may_end: true, task::init);

/// Runs a hook and always reports success. An `optional` plugin's errors are ignored, so a refusal
/// ends the process, where that is a user's command or task and never a daemon.
fn guard(may_end: bool, hook: impl FnOnce() -> Outcome) -> c_int {
    let message = match catch_unwind(AssertUnwindSafe(hook)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the plugin failed unexpectedly; please report this".into(),
    };
    spank::log_error(&message);
    if may_end {
        spank::end_process(1);
    }
    0
}

fn init(spank: &Spank, _: &Settings) -> Outcome {
    match spank::context() {
        Context::Allocator | Context::Srun => {
            spank.register_options();
            client::init()
        }
        // This runs as root on every step, so it must not fail or read anything of the job.
        Context::Node => {
            spank.register_options();
            Ok(())
        }
        Context::Other => Ok(()),
    }
}

fn init_post_opt(_: &Spank, settings: &Settings) -> Outcome {
    match spank::context() {
        Context::Allocator | Context::Srun => client::options_parsed(settings),
        Context::Node | Context::Other => Ok(()),
    }
}
