//! The supervisor's output and state file. Each has a thread, so that neither a reader that has
//! stalled nor a dead file system can stop the service.

use crate::channel::notes::{Note, Notifier, Sink};
use crate::host::record;
use slurm_vllm_control::ending::{Address, Outcome};
use slurm_vllm_control::record::Record;
use slurm_vllm_plan::text::{self, count};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// More of the head's output than this is left out while nothing reads it; its log has all.
const MAX_BACKLOG: usize = 32 << 20;
/// How long the end of a service waits for a reader that takes nothing.
const FLUSH_TIME: Duration = Duration::from_secs(2);
const LAST_NOTE_TIME: Duration = Duration::from_millis(200);
/// How often a service that has started looks for others of its job.
const LOOK_AROUND: Duration = Duration::from_secs(5);

enum Item {
    Output {
        is_stderr: bool,
        bytes: Vec<u8>,
    },
    /// Output is left out from here on, until all before it has been read.
    Gap,
    /// The progress bar, which other output clears; empty for none.
    Bar(String),
    Note(Note),
    Flush(oneshot::Sender<()>),
}

enum Filing {
    Record(PathBuf, u32, Box<Record>),
    Flush(oneshot::Sender<()>),
}

/// Bytes of output that wait for the reader, and bytes that were left out since the last note.
#[derive(Default)]
struct Backlog {
    waiting: AtomicUsize,
    left_out: AtomicUsize,
}

#[derive(Clone)]
pub struct Console {
    items: mpsc::Sender<Item>,
    filings: mpsc::Sender<Filing>,
    backlog: Arc<Backlog>,
    /// The service's name, once its job is known to have another.
    mark: Arc<OnceLock<String>>,
    notifier: Arc<Mutex<Option<Notifier>>>,
    pub is_terminal: bool,
    pub is_under_a_batch_wrapper: bool,
}

impl Console {
    /// Tells the wrapper, if there is one, that a service starts at `address`.
    pub fn start(address: Address, is_ray: bool) -> Self {
        let ((items, to_print), (filings, to_file)) = (mpsc::channel(), mpsc::channel());
        let mut notifier = Notifier::connect();
        let console = Self {
            items,
            filings,
            backlog: Arc::default(),
            mark: Arc::default(),
            is_terminal: std::io::stderr().is_terminal(),
            is_under_a_batch_wrapper: notifier
                .as_mut()
                .is_some_and(|notifier| notifier.announce(address, is_ray)),
            notifier: Arc::new(Mutex::new(notifier)),
        };
        let (backlog, notifier) = (console.backlog.clone(), console.notifier.clone());
        std::thread::spawn(move || print(to_print, &backlog, &notifier));
        let mark = console.mark.clone();
        std::thread::spawn(move || file(to_file, &mark));
        console
    }

    pub fn forward(&self, is_stderr: bool, text: &str) {
        let Backlog { waiting, left_out } = &*self.backlog;
        if left_out.load(Relaxed) == 0 && waiting.load(Relaxed) < MAX_BACKLOG {
            self.write(is_stderr, text);
        } else if !text.is_empty() && left_out.fetch_add(text.len(), Relaxed) == 0 {
            let _ = self.items.send(Item::Gap);
        }
    }

    fn write(&self, is_stderr: bool, text: &str) {
        let bytes = text::to_bytes(text);
        self.backlog.waiting.fetch_add(bytes.len(), Relaxed);
        let _ = self.items.send(Item::Output { is_stderr, bytes });
    }

    /// Prints our own lines, in the job's output as well if the script sent the server's elsewhere.
    pub fn say(&self, lines: &str) {
        self.say_unmarked(&self.marked(lines));
    }

    /// For lines that name the service themselves.
    pub fn say_unmarked(&self, lines: &str) {
        self.write(true, &crate::host::labelled(lines));
        self.note(Note::line(lines));
    }

    pub fn fail(&self, report: &str) {
        let report = self.marked(report);
        self.write(true, &crate::host::labelled(&report));
        self.note(Note::failure(&report));
    }

    /// Where several services share an output, the first line of a message says whose it is.
    fn marked(&self, lines: &str) -> String {
        let Some(name) = self.mark.get() else { return lines.into() };
        let (first, rest) = lines.split_at(lines.find('\n').unwrap_or(lines.len()));
        format!("{first} (service {name}){rest}")
    }

    pub fn bar(&self, line: String) {
        let _ = self.items.send(Item::Bar(line));
    }

    /// The job's status depends on this, so it does not queue behind output that nobody reads.
    pub fn ended(&self, outcome: Outcome, lost_node: Option<String>) {
        send(&self.notifier, &Note::Ended { outcome, lost_node });
    }

    pub fn note(&self, note: Note) {
        let _ = self.items.send(Item::Note(note));
    }

    pub fn record(&self, folder: PathBuf, mode: u32, record: Record) {
        let _ = self.filings.send(Filing::Record(folder, mode, Box::new(record)));
    }

    /// Waits for both threads to catch up, for as long as the output's reader makes headway.
    pub async fn flush(&self) {
        let ((printed, printing), (filed, filing)) = (oneshot::channel(), oneshot::channel());
        let _ = (self.items.send(Item::Flush(printed)), self.filings.send(Filing::Flush(filed)));
        let mut both = std::pin::pin!(async { tokio::join!(printing, filing) });
        let mut waiting = self.backlog.waiting.load(Relaxed);
        while tokio::time::timeout(FLUSH_TIME, &mut both).await.is_err() {
            let before = std::mem::replace(&mut waiting, self.backlog.waiting.load(Relaxed));
            if waiting >= before {
                return self.own_up(waiting + self.backlog.left_out.load(Relaxed)).await;
            }
        }
    }

    /// Tells of output that will never be read, by a way that does not pass its reader.
    async fn own_up(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let line = self.marked(&gap_note(bytes));
        send(&self.notifier, &Note::Aside(line.clone(), Sink::own()));
        if !Sink::own().is_pipe {
            let saying = tokio::task::spawn_blocking(move || crate::host::say(&line));
            let _ = tokio::time::timeout(LAST_NOTE_TIME, saying).await;
        }
    }
}

fn gap_note(bytes: usize) -> String {
    format!(
        "warning: {} of the server's output were left out, as its reader did not keep up; see `slurm-vllm logs`",
        count(bytes, "byte")
    )
}

fn send(notifier: &Mutex<Option<Notifier>>, note: &Note) {
    if let Ok(Some(notifier)) = notifier.lock().as_deref_mut() {
        notifier.send(note);
    }
}

fn print(items: mpsc::Receiver<Item>, backlog: &Backlog, notifier: &Mutex<Option<Notifier>>) {
    let mut bar = String::new();
    let draw = |line: &str| drop(write!(std::io::stderr(), "\r\x1b[K{line}"));
    for item in items {
        match item {
            Item::Output { is_stderr, bytes } => {
                if !bar.is_empty() {
                    draw("");
                }
                let _ = match is_stderr {
                    true => std::io::stderr().write_all(&bytes),
                    false => {
                        std::io::stdout().write_all(&bytes).and_then(|()| std::io::stdout().flush())
                    }
                };
                backlog.waiting.fetch_sub(bytes.len(), Relaxed);
                if !bar.is_empty() {
                    draw(&bar);
                }
            }
            Item::Gap => {
                let line = gap_note(backlog.left_out.swap(0, Relaxed));
                crate::host::say(&line);
                send(notifier, &Note::line(&line));
            }
            Item::Bar(line) if line != bar => {
                draw(&line);
                bar = line;
            }
            Item::Bar(_) => {}
            Item::Note(note) => send(notifier, &note),
            Item::Flush(done) => drop(done.send(())),
        }
    }
}

fn has_neighbour(record: &Record, folder: &Path) -> bool {
    let own = record::path(record, folder);
    record::paths(record.job, folder).any(|path| path != own)
}

fn file(filings: mpsc::Receiver<Filing>, mark: &OnceLock<String>) {
    let (mut indexed_at, mut looked_at) = (None::<Instant>, Instant::now());
    while let Ok(first) = filings.recv() {
        let (mut latest, mut flushes) = (None, Vec::new());
        for filing in [first].into_iter().chain(filings.try_iter()) {
            match filing {
                Filing::Record(folder, mode, record) => latest = Some((folder, mode, record)),
                Filing::Flush(done) => flushes.push(done),
            }
        }
        if let Some((folder, mode, record)) = latest {
            // Agents write to the same folder, and say so when they cannot.
            let _ = record::write(&record, &folder, mode);
            if indexed_at.is_none_or(|at| at.elapsed() > record::INDEX_AGE / 2) {
                indexed_at = Some(Instant::now());
                record::add_to_index(&record, &folder);
            }
            let is_due = record.seconds_to_ready.is_none() || looked_at.elapsed() > LOOK_AROUND;
            if is_due && mark.get().is_none() {
                looked_at = Instant::now();
                if has_neighbour(&record, &folder) {
                    let _ = mark.set(record.name);
                }
            }
        }
        for done in flushes {
            let _ = done.send(());
        }
    }
}
