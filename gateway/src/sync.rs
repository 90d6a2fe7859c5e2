//! Locks that survive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Our critical sections leave their data whole, so one request's panic need not end the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
