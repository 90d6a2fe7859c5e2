//! The log that `SLURM_VLLM_LOG` turns on: this program's `tracing` events, on standard error.
//!
//! An event must not hold a server's arguments, an environment or a message's body, since any of
//! them may contain a key.

use crate::host::labelled;
use crate::host::os::{self, env};
use anyhow::{Result, anyhow};
use nix::sys::signal::{SigSet, SigmaskHow};
use slurm_vllm_plan::text::{count, quoted};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormattedFields, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

const VARIABLE: &str = "SLURM_VLLM_LOG";
/// The names of all our crates begin with this. The events of others may quote a request's headers.
const OUR_CRATES: &str = "slurm_vllm";
/// More events than this are left out while nothing reads standard error.
const MAX_BACKLOG: usize = 8192;
/// How long a process that is about to end waits for that reader.
const FLUSH_TIME: Duration = Duration::from_secs(1);

static ROLE: Mutex<&str> = Mutex::new("");
/// Started by the first event, so that a run with none pays nothing.
static QUEUE: OnceLock<Queue> = OnceLock::new();

/// The level that the user has asked for.
fn chosen_level() -> Result<LevelFilter> {
    parse_level(&env::get(VARIABLE).unwrap_or_default())
}

/// Only the roles that a user starts say this, so that the agents do not repeat it on every node.
pub fn warn_of_a_bad_level() {
    if let Err(error) = chosen_level() {
        crate::host::say(&format!("warning: {error}"));
    }
}

fn parse_level(text: &str) -> Result<LevelFilter> {
    match text.trim().to_ascii_lowercase().as_str() {
        "off" => Ok(LevelFilter::OFF),
        "error" => Ok(LevelFilter::ERROR),
        "" | "warn" | "warning" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" => Ok(LevelFilter::TRACE),
        _ => Err(anyhow!(
            "{VARIABLE} cannot be {}, so it is ignored; give off, error, warn, info, debug or trace",
            quoted(text)
        )),
    }
}

/// Starts the log of a process that plays `role`. A level that does not parse counts as the default.
pub fn start(role: &'static str) {
    set_role(role);
    let level = chosen_level().unwrap_or(LevelFilter::WARN);
    let queue = || QUEUE.get_or_init(|| Queue::start(std::io::stderr()));
    let _ = tracing::subscriber::set_global_default(subscriber(level, queue));
}

/// For a process that takes on another role, as `catch` does when it becomes a supervisor.
pub fn set_role(role: &'static str) {
    *ROLE.lock().unwrap_or_else(PoisonError::into_inner) = role;
}

/// Waits a moment for the events so far to be written. Call it before an exit or an `exec`.
pub fn flush() {
    QUEUE.get().into_iter().for_each(Queue::flush);
}

fn subscriber(
    level: LevelFilter,
    output: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    let node = || env::get("SLURMD_NODENAME").unwrap_or_else(os::host_name);
    let format = Format { node: (level > LevelFilter::WARN).then(node) };
    let lines = tracing_subscriber::fmt::layer().event_format(format).with_writer(output);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target(OUR_CRATES, level))
}

/// `slurm-vllm: debug: [TIME ROLE NODE] MESSAGE`, on each line of a message.
struct Format {
    /// Nothing at the default level, where a warning is to look like our other warnings.
    node: Option<String>,
}

impl<S, N> FormatEvent<S, N> for Format
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut output: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let mut prefix = match *event.metadata().level() {
            Level::WARN => "warning: ".into(),
            level => format!("{}: ", level.as_str().to_ascii_lowercase()),
        };
        if let Some(node) = &self.node {
            let mut time = String::new();
            SystemTime.format_time(&mut Writer::new(&mut time))?;
            let role = *ROLE.lock().unwrap_or_else(PoisonError::into_inner);
            prefix += &format!("[{time} {role} {node}] ");
        }
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            let fields = extensions.get::<FormattedFields<N>>().filter(|fields| !fields.is_empty());
            message.extend(fields.map(|fields| format!(" {fields}")));
        }
        message.lines().try_for_each(|line| output.write_str(&labelled(&format!("{prefix}{line}"))))
    }
}

enum Item {
    Event(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

/// Hands events to a thread, so that a reader that has stalled holds up nothing but the log.
struct Queue {
    items: mpsc::SyncSender<Item>,
    left_out: Arc<AtomicUsize>,
}

impl Queue {
    fn start(output: impl Write + Send + 'static) -> Self {
        let (items, to_write) = mpsc::sync_channel(MAX_BACKLOG);
        let queue = Self { items, left_out: Arc::default() };
        let left_out = queue.left_out.clone();
        // A thread inherits its mask. This one must not take a signal that the process waits for.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
        let _ = std::thread::Builder::new().spawn(move || write_out(to_write, &left_out, output));
        let _ = mask.and_then(|mask| mask.thread_set_mask());
        queue
    }

    fn flush(&self) {
        let (done, written) = mpsc::channel();
        let _ = self.items.try_send(Item::Flush(done));
        let _ = written.recv_timeout(FLUSH_TIME);
    }
}

/// Each write is one whole event.
impl Write for &Queue {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        if self.items.try_send(Item::Event(event.into())).is_err() {
            self.left_out.fetch_add(1, Relaxed);
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn write_out(items: mpsc::Receiver<Item>, left_out: &AtomicUsize, mut output: impl Write) {
    for item in items {
        match item {
            Item::Event(bytes) => drop(output.write_all(&bytes)),
            Item::Flush(done) => drop(done.send(())),
        }
        if let lost @ 1.. = left_out.swap(0, Relaxed) {
            let events = count(lost, "event");
            let note = format!("warning: the log left out {events}, as its reader did not keep up");
            let _ = output.write_all(labelled(&note).as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;

    fn logged(level: &str) -> String {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let subscriber = subscriber(parse_level(level).unwrap(), Mutex::new(writer));
        tracing::subscriber::with_default(subscriber, || {
            tracing::warn!("the disk is full");
            let _span = tracing::debug_span!("replica", replica = 3).entered();
            tracing::debug!(port = 80, "two\nlines");
            tracing::error!(target: "hyper::proto", "authorization: Bearer key");
        });
        std::io::read_to_string(&mut reader).unwrap()
    }

    #[test]
    fn by_default_only_our_warnings_show_and_look_like_the_others() {
        assert_eq!(logged(""), "slurm-vllm: warning: the disk is full\n");
        assert_eq!(logged("OFF"), "");
    }

    #[test]
    fn debug_stamps_every_line_and_leaves_other_crates_out() {
        set_role("agent");
        let log = logged(" Debug ");
        let lines: Vec<_> = log.lines().map(|line| line.split_once("] ").unwrap()).collect();
        let messages: Vec<_> = lines.iter().map(|(_, message)| *message).collect();
        assert_eq!(messages, ["the disk is full", "two", "lines port=80 replica=3"]);
        assert!(lines[0].0.starts_with("slurm-vllm: warning: [2"), "{log}");
        assert!(lines[2].0.starts_with("slurm-vllm: debug: [2"), "{log}");
        assert!(lines.iter().all(|(stamp, _)| stamp.contains("Z agent ")), "{log}");
    }

    #[test]
    fn a_bad_level_is_named_with_the_good_ones() {
        let message = parse_level("verbose").unwrap_err().to_string();
        assert!(message.contains("'verbose'") && message.contains("debug"), "{message}");
    }

    #[test]
    fn a_full_pipe_loses_events_and_says_so_but_blocks_nobody() {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let (queue, event) = (Queue::start(writer), format!("{:1023}\n", "event"));
        for _ in 0..2 * MAX_BACKLOG {
            (&queue).write_all(event.as_bytes()).unwrap();
        }
        drop(queue);
        let mut log = String::new();
        reader.read_to_string(&mut log).unwrap();
        let number = |line: &str| line.split(' ').find_map(|word| word.parse::<usize>().ok());
        let lost: usize = log.lines().filter_map(number).sum();
        assert!(lost > 0);
        assert_eq!(
            log.lines().filter(|line| line.starts_with("event")).count() + lost,
            2 * MAX_BACKLOG
        );
    }
}
