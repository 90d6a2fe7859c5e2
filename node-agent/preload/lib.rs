//! A library on `LD_PRELOAD` that catches a vLLM server before its `main` runs. It is needed for
//! scripts that overwrite `PYTHONPATH`, and for containers, whose start is caught on the host.
//!
//! It replaces no function. Its one constructor looks at the command line and, for Python or a
//! container runtime, may hand it to `slurm-vllm`, which decides. In a job that no plugin acts on,
//! it does the same with `srun`, `sbatch` and `salloc`. Any other Python may make an `LLM`, so it
//! gets the Python hook back on its path. Inside a container, that is all that happens.
#![no_std]

mod filter;

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null;
use filter::{is_python, is_slurm_command, may_start_a_container, may_start_a_server};

type Words = *const *const c_char;

unsafe extern "C" {
    fn abort() -> !;
    fn asprintf(text: *mut *const c_char, format: *const c_char, ...) -> c_int;
    fn calloc(count: usize, size: usize) -> *mut *const c_char;
    fn execv(program: *const c_char, words: Words) -> c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    fn getpid() -> c_int;
    fn readlink(path: *const c_char, target: *mut u8, size: usize) -> isize;
    fn strstr(text: *const c_char, part: *const c_char) -> *const c_char;
    fn setenv(name: *const c_char, value: *const c_char, replaces: c_int) -> c_int;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: `abort` has no preconditions.
    unsafe { abort() }
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, Words, Words) = on_load;

/// Whether `mark` is `PID:WORDS` for this very command, which `slurm-vllm` has sent back.
fn is_passed(mark: &[u8], pid: usize, words: usize) -> bool {
    let number = |digits: &[u8]| {
        digits
            .iter()
            .fold(0usize, |n, digit| n.wrapping_mul(10).wrapping_add(usize::from(digit & 15)))
    };
    mark.split(|byte| *byte == b':').map(number).eq([pid, words])
}

/// Puts `hooks` on `PYTHONPATH` if it is missing there. The Python hook takes it off again.
///
/// # Safety
/// `hooks` is null or NUL-terminated.
unsafe fn lend_python_hook(hooks: *const c_char) {
    // SAFETY: `getenv` returns null or a NUL-terminated string, and each format has its strings.
    unsafe {
        let (own, mut path) = (getenv(c"PYTHONPATH".as_ptr()), null());
        if hooks.is_null() || !own.is_null() && !strstr(own, hooks).is_null() {
            return;
        }
        let format = if own.is_null() || *own == 0 { c"%s" } else { c"%s:%s" };
        if asprintf(&mut path, format.as_ptr(), hooks, own) > 0 {
            setenv(c"PYTHONPATH".as_ptr(), path, 1);
            setenv(c"SLURM_VLLM_LENT".as_ptr(), hooks, 1);
        }
    }
}

unsafe extern "C" fn on_load(count: c_int, words: Words, environment: Words) {
    let count = count as usize;
    // Only glibc passes these to a constructor; the environment then follows the words.
    if words.is_null() || words.wrapping_add(count).wrapping_add(1) != environment {
        return;
    }
    // SAFETY: `words` holds `count` NUL-terminated strings, `getenv` returns null or another, and
    // the new list has room for all of them and a closing null.
    unsafe {
        let word = |at| CStr::from_ptr(*words.add(at)).to_bytes();
        let is_set = |name: &CStr| !getenv(name.as_ptr()).is_null();
        let is_in_job = || is_set(c"SLURM_VLLM_FRONT_END") && is_set(c"SLURM_JOB_ID");
        let is_for_front_end = count > 0 && is_slurm_command(word(0)) && is_in_job();
        let may_serve = may_start_a_server((0..count).map(word));
        let inside = getenv(c"SLURM_VLLM_INSIDE".as_ptr());
        let is_python = count > 0 && is_python(word(0));
        if !inside.is_null() {
            if is_python {
                lend_python_hook(inside);
            }
            return;
        }
        let mark = getenv(c"SLURM_VLLM_PASS".as_ptr());
        let passed =
            !mark.is_null() && is_passed(CStr::from_ptr(mark).to_bytes(), getpid() as usize, count);
        if is_python && (!may_serve || passed) {
            lend_python_hook(getenv(c"SLURM_VLLM_HOOKS".as_ptr()));
        }
        if !is_for_front_end && !may_serve && !may_start_a_container((0..count).map(word)) {
            return;
        }
        let program = getenv(c"SLURM_VLLM_PROGRAM".as_ptr());
        let mut executable = [0u8; 4096];
        if program.is_null()
            || passed
            || readlink(c"/proc/self/exe".as_ptr(), executable.as_mut_ptr(), 4095) <= 0
        {
            return;
        }
        let ours = [program, c"catch".as_ptr(), executable.as_ptr().cast()];
        let list = calloc(ours.len() + count + 1, size_of::<*const c_char>());
        if list.is_null() {
            return;
        }
        let all = ours.into_iter().chain((0..count).map(|at| *words.add(at))).chain([null()]);
        for (at, word) in all.enumerate() {
            list.add(at).write(word);
        }
        // If this fails, the program runs as it would have, and the wrapper reports it.
        execv(program, list);
    }
}
