//! Safe wrappers for what the plugin calls in Slurm and libc.

use crate::given;
use slurm_vllm_plan::options::{MAX_VALUE, TABLE};
use slurm_vllm_plan::submission::Client;
use slurm_vllm_plan::text;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::panic::catch_unwind;
use std::path::PathBuf;

#[allow(dead_code, non_camel_case_types, non_upper_case_globals)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/slurm.rs"));
}

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 5] = *b"vllm\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "plugin_version")]
static VERSION: u32 = sys::SLURM_VERSION_NUMBER;

/// Slurm's year and month, which are the same in every program that loads this build.
pub fn release() -> (u32, u32) {
    (VERSION >> 16, VERSION >> 8 & 0xff)
}

pub fn log_error(message: &str) {
    // SAFETY: the format takes one string, and both are NUL-terminated.
    unsafe { sys::slurm_error(c"slurm-vllm: %s".as_ptr(), c_string(message).as_ptr()) }
}

pub fn end_process(status: c_int) -> ! {
    // SAFETY: `_exit` has no preconditions, and runs none of Slurm's exit handlers.
    unsafe { libc::_exit(status) }
}

fn c_string(text: &str) -> CString {
    CString::new(text::to_bytes(text)).unwrap_or_default()
}

/// # Safety
/// `words` must point to `count` NUL-terminated strings, or be null.
pub unsafe fn strings(count: c_int, words: *const *mut c_char) -> Vec<String> {
    let count = if words.is_null() { 0 } else { count.max(0) as usize };
    // SAFETY: by this function's contract.
    (0..count)
        .map(|at| text::from_bytes(unsafe { CStr::from_ptr(*words.add(at)) }.to_bytes()))
        .collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Context {
    /// sbatch or salloc.
    Allocator,
    Srun,
    /// slurmstepd and its tasks.
    Node,
    Other,
}

pub fn context() -> Context {
    // SAFETY: it takes no arguments and only reads Slurm's own state.
    match unsafe { sys::spank_context() } {
        sys::S_CTX_ALLOCATOR => Context::Allocator,
        sys::S_CTX_LOCAL => Context::Srun,
        sys::S_CTX_REMOTE => Context::Node,
        _ => Context::Other,
    }
}

pub fn in_client() -> bool {
    matches!(context(), Context::Allocator | Context::Srun)
}

/// Told by its global options, since sites rename and wrap the programs.
pub fn client() -> Option<Client> {
    match context() {
        Context::Srun => Some(Client::Srun),
        _ if symbol(c"saopt").is_some() => Some(Client::Salloc),
        // scrontab has sbatch's options too, but no function that reads them twice.
        _ => symbol(c"process_options_second_pass").map(|_| Client::Sbatch),
    }
}

/// Slurm calls this for each option. As root it only keeps the bytes.
unsafe extern "C" fn option_given(option: c_int, value: *const c_char, remote: c_int) -> c_int {
    let accept = || {
        // SAFETY: Slurm passes null or a NUL-terminated string.
        let value = if value.is_null() { &[] } else { unsafe { CStr::from_ptr(value) }.to_bytes() };
        given::remember(option as usize, &value[..value.len().min(MAX_VALUE + 1)]);
        let refusal = if remote == 0 && in_client() { given::options().err() } else { None };
        // Returning an error would have Slurm print the value again, whole.
        if let Some(refusal) = refusal {
            log_error(&refusal.message);
            end_process(1);
        }
        0
    };
    catch_unwind(accept).unwrap_or(-1)
}

/// The handle that Slurm passes to a hook, valid for that call.
#[repr(transparent)]
pub struct Spank(sys::spank_t);

impl Spank {
    pub fn register_options(&self) {
        for (position, spec) in TABLE.iter().enumerate() {
            let name = c_string(&format!("vllm-{}", spec.name));
            let value = spec.value.map(c_string);
            let help = c_string(&format!("[slurm-vllm] {}", spec.help));
            let mut option = sys::spank_option {
                name: name.as_ptr().cast_mut(),
                arginfo: value
                    .as_ref()
                    .map_or(std::ptr::null_mut(), |value| value.as_ptr().cast_mut()),
                usage: help.as_ptr().cast_mut(),
                has_arg: value.is_some().into(),
                val: position as c_int,
                cb: Some(option_given),
            };
            // SAFETY: the handle is valid, and Slurm copies the option and its strings.
            unsafe { sys::spank_option_register(self.0, &mut option) };
        }
    }

    fn number(&self, item: sys::spank_item_t) -> Option<u32> {
        let mut number = 0u32;
        // SAFETY: every item asked for through here is one 32-bit integer.
        (unsafe { sys::spank_get_item(self.0, item, &raw mut number) } == 0).then_some(number)
    }

    pub fn job_id(&self) -> Option<u32> {
        self.number(sys::S_JOB_ID)
    }

    pub fn step_id(&self) -> Option<u32> {
        self.number(sys::S_JOB_STEPID)
    }

    pub fn task_id(&self) -> Option<u32> {
        self.number(sys::S_TASK_GLOBAL_ID)
    }

    pub fn task_count(&self) -> Option<u32> {
        self.number(sys::S_JOB_TOTAL_TASK_COUNT)
    }

    pub fn local_task_id(&self) -> Option<u32> {
        self.number(sys::S_TASK_ID)
    }

    pub fn local_task_count(&self) -> Option<u32> {
        self.number(sys::S_JOB_LOCAL_TASK_COUNT)
    }

    fn argv(&self) -> (c_int, *mut *mut c_char) {
        let (mut count, mut words): (c_int, *mut *mut c_char) = (0, std::ptr::null_mut());
        // SAFETY: this item fills an `int` and a `char **`; on failure both stay as they are.
        unsafe { sys::spank_get_item(self.0, sys::S_JOB_ARGV, &raw mut count, &raw mut words) };
        (count, words)
    }

    pub fn command(&self) -> Vec<String> {
        let (count, words) = self.argv();
        // SAFETY: Slurm's own array of `count` strings, or null.
        unsafe { strings(count, words) }
    }

    /// Works from Slurm 23.11 on.
    pub fn prepend_to_command(&self, words: &[&str]) -> bool {
        type Prepend = unsafe extern "C" fn(sys::spank_t, c_int, *const *const c_char) -> c_int;
        let Some(prepend) = symbol(c"spank_prepend_task_argv") else {
            return false;
        };
        let words: Vec<CString> = words.iter().map(|word| c_string(word)).collect();
        let pointers: Vec<*const c_char> = words.iter().map(|word| word.as_ptr()).collect();
        // SAFETY: spank.h gives the function this signature, and it copies the strings.
        unsafe {
            std::mem::transmute::<*mut c_void, Prepend>(prepend)(
                self.0,
                pointers.len() as c_int,
                pointers.as_ptr(),
            ) == 0
        }
    }

    pub fn replace_program(&self, program: &str) {
        let (count, words) = self.argv();
        if count > 0 && !words.is_null() {
            // SAFETY: the array is this forked task's own copy and has a first element. Slurm may
            // free that element, and its allocator keeps a header, so it has to come from there.
            unsafe { *words = slurm_copy(&c_string(program)) };
        }
    }

    /// A variable of the task, which is not the environment of this process.
    pub fn variable(&self, name: &str) -> Option<String> {
        let name = c_string(name);
        // Slurm holds no variable above 128 KiB.
        for size in [256, 128 * 1024 + 1] {
            let mut buffer = vec![0u8; size];
            // SAFETY: the buffer has the length that is passed.
            let status = unsafe {
                sys::spank_getenv(self.0, name.as_ptr(), buffer.as_mut_ptr().cast(), size as c_int)
            };
            if status == 0 {
                return CStr::from_bytes_until_nul(&buffer)
                    .ok()
                    .map(|value| text::from_bytes(value.to_bytes()));
            } else if status != sys::ESPANK_NOSPACE {
                break;
            }
        }
        None
    }

    pub fn set_variable(&self, name: &str, value: Option<&str>) {
        let name = c_string(name);
        // SAFETY: the handle is valid, and Slurm copies the strings.
        unsafe {
            match value {
                Some(value) => {
                    sys::spank_setenv(self.0, name.as_ptr(), c_string(value).as_ptr(), 1)
                }
                None => sys::spank_unsetenv(self.0, name.as_ptr()),
            }
        };
    }
}

/// A symbol that only some releases or programs have.
fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is NUL-terminated.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
        .filter(|address| !address.is_null())
}

/// A copy of `text` that Slurm may free; it is never freed otherwise.
fn slurm_copy(text: &CStr) -> *mut c_char {
    type Copy = unsafe extern "C" fn(*const c_char) -> *mut c_char;
    match symbol(c"slurm_xstrdup") {
        // SAFETY: `xstrdup` has this signature in every release.
        Some(copy) => unsafe { std::mem::transmute::<*mut c_void, Copy>(copy)(text.as_ptr()) },
        None => text.to_owned().into_raw(),
    }
}

/// Slurm's private accessors for a client's own options, the same from 22.05 to 26.05.
struct OptionAccess {
    options: *mut c_void,
    is_set: unsafe extern "C" fn(*mut c_void, *const c_char) -> bool,
    get: unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_char,
    set: unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char, bool) -> c_int,
}

#[allow(clippy::missing_transmute_annotations)]
fn option_access() -> Option<OptionAccess> {
    // SAFETY: slurm_opt.h gives the functions the signatures of these fields.
    unsafe {
        Some(OptionAccess {
            options: symbol(c"opt")?,
            is_set: std::mem::transmute(symbol(c"slurm_option_isset")?),
            get: std::mem::transmute(symbol(c"slurm_option_get")?),
            set: std::mem::transmute(symbol(c"slurm_option_set")?),
        })
    }
}

pub fn can_read_options() -> bool {
    option_access().is_some()
}

/// One of Slurm's own options, by its long name, if it was given.
pub fn slurm_option(name: &str) -> Option<String> {
    let (access, name) = (option_access()?, c_string(name));
    // SAFETY: `options` is the client's global, and the result is null or a NUL-terminated string.
    // It is left unfreed: there are a few dozen at most, in a short-lived command.
    unsafe {
        let value = (access.is_set)(access.options, name.as_ptr())
            .then(|| (access.get)(access.options, name.as_ptr()))?;
        Some(if value.is_null() {
            String::new()
        } else {
            text::from_bytes(CStr::from_ptr(value).to_bytes())
        })
    }
}

pub fn set_slurm_option(name: &str, value: &str) {
    if let Some(access) = option_access() {
        // SAFETY: `options` is the client's global, and Slurm copies the strings.
        unsafe {
            (access.set)(access.options, c_string(name).as_ptr(), c_string(value).as_ptr(), false)
        };
    }
}

/// How many of the client's arguments were options: the command line is what it parses last.
pub fn option_words() -> usize {
    unsafe extern "C" {
        static optind: c_int;
    }
    // SAFETY: libc's own variable, which only this thread's `getopt` writes.
    (unsafe { std::ptr::read_volatile(&raw const optind) } - 1).max(0) as usize
}

/// Changes a client's own environment.
pub fn set_variable(name: &str, value: Option<&str>) {
    // SAFETY: Slurm changes the environment on this same thread, before and after the hooks.
    unsafe {
        match value {
            Some(value) => libc::setenv(c_string(name).as_ptr(), c_string(value).as_ptr(), 1),
            None => libc::unsetenv(c_string(name).as_ptr()),
        }
    };
}

pub fn plugin_path() -> Option<PathBuf> {
    // SAFETY: `dladdr` fills the zeroed structure, with a NUL-terminated name if it succeeds.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(plugin_path as *const c_void, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| {
                text::to_os(&text::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())).into()
            })
    }
}

/// # Safety
/// `descriptor` must be negative, or newly opened and owned by nobody else.
unsafe fn owned(descriptor: c_int) -> io::Result<File> {
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: by this function's contract.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

pub fn memory_file() -> io::Result<File> {
    // SAFETY: the call returns a new descriptor or -1.
    unsafe { owned(libc::memfd_create(c"slurm-vllm".as_ptr(), libc::MFD_CLOEXEC)) }
}

pub fn duplicate(descriptor: c_int) -> io::Result<File> {
    // SAFETY: the call returns a new descriptor or -1.
    unsafe { owned(libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0)) }
}

pub fn replace_descriptor(descriptor: c_int, file: &File) -> io::Result<()> {
    // SAFETY: `descriptor` was inherited, so no Rust value owns it.
    if unsafe { libc::dup2(file.as_raw_fd(), descriptor) } < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
