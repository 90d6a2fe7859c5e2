//! The options that Slurm has handed to this process.

use slurm_vllm_plan::options::{Options, TABLE};
use slurm_vllm_plan::{Result, text};
use std::sync::Mutex;

/// Values by their position in [`TABLE`], unread. Only Slurm's main thread takes the lock.
static GIVEN: Mutex<Vec<(usize, Vec<u8>)>> = Mutex::new(Vec::new());

pub fn remember(option: usize, value: &[u8]) {
    if let Ok(mut given) = GIVEN.try_lock() {
        given.retain(|(other, _)| *other != option);
        given.push((option, value.to_vec()));
    }
}

pub fn options() -> Result<Options> {
    let mut options = Options::default();
    for (option, value) in GIVEN.try_lock().map(|given| given.clone()).unwrap_or_default() {
        if let Some(spec) = TABLE.get(option) {
            options.set(spec.name, &text::from_bytes(&value))?;
        }
    }
    Ok(options)
}
