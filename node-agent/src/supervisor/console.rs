//! The supervisor's output and state file. Each has a thread, so that neither a reader that has
//! stalled nor a dead file system can stop the service.

use crate::record::{self, Record};
use crate::wrapper::{Note, Notifier};
use slurm_vllm_plan::ending::{Address, Outcome};
use slurm_vllm_plan::text;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use tokio::sync::oneshot;

/// More of the head's output than this is dropped while nothing reads it; its log has all.
const MAX_BACKLOG: usize = 32 << 20;
const FLUSH_TIME: Duration = Duration::from_secs(2);

enum Item {
    Output {
        is_stderr: bool,
        bytes: Vec<u8>,
    },
    /// The progress bar, which other output clears; empty for none.
    Bar(String),
    Note(Note),
    Flush(oneshot::Sender<()>),
}

enum Filing {
    Record(PathBuf, u32, Box<Record>),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Console {
    items: mpsc::Sender<Item>,
    filings: mpsc::Sender<Filing>,
    backlog: Arc<AtomicUsize>,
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
            is_terminal: std::io::stderr().is_terminal(),
            is_under_a_batch_wrapper: notifier
                .as_mut()
                .is_some_and(|notifier| notifier.announce(address, is_ray)),
            notifier: Arc::new(Mutex::new(notifier)),
        };
        let (backlog, notifier) = (console.backlog.clone(), console.notifier.clone());
        std::thread::spawn(move || print(to_print, &backlog, &notifier));
        std::thread::spawn(move || file(to_file));
        console
    }

    pub fn forward(&self, is_stderr: bool, text: &str) {
        if self.backlog.load(Relaxed) < MAX_BACKLOG {
            self.write(is_stderr, text);
        }
    }

    fn write(&self, is_stderr: bool, text: &str) {
        let bytes = text::to_bytes(text);
        self.backlog.fetch_add(bytes.len(), Relaxed);
        let _ = self.items.send(Item::Output { is_stderr, bytes });
    }

    /// Prints our own lines, in the job's output as well if the script sent the server's elsewhere.
    pub fn say(&self, lines: &str) {
        self.write(true, &crate::labelled(lines));
        self.note(Note::line(lines));
    }

    pub fn fail(&self, report: &str) {
        self.write(true, &crate::labelled(report));
        self.note(Note::failure(report));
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

    /// Waits a short while for both threads to catch up.
    pub async fn flush(&self) {
        let ((printed, printing), (filed, filing)) = (oneshot::channel(), oneshot::channel());
        let _ = (self.items.send(Item::Flush(printed)), self.filings.send(Filing::Flush(filed)));
        let _ = tokio::time::timeout(FLUSH_TIME, async { tokio::join!(printing, filing) }).await;
    }
}

fn send(notifier: &Mutex<Option<Notifier>>, note: &Note) {
    if let Ok(Some(notifier)) = notifier.lock().as_deref_mut() {
        notifier.send(note);
    }
}

fn print(items: mpsc::Receiver<Item>, backlog: &AtomicUsize, notifier: &Mutex<Option<Notifier>>) {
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
                backlog.fetch_sub(bytes.len(), Relaxed);
                if !bar.is_empty() {
                    draw(&bar);
                }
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

fn file(filings: mpsc::Receiver<Filing>) {
    let mut indexed = false;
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
            let _ = record.write(&folder, mode);
            if !std::mem::replace(&mut indexed, true) {
                record::add_to_index(&record, &folder);
            }
        }
        for done in flushes {
            let _ = done.send(());
        }
    }
}
