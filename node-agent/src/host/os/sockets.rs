//! This node's TCP sockets, as the kernel lists them.

use super::processes;
use nix::unistd::Pid;

const CONNECTING: &str = "02";
const LISTENING: &str = "0A";

/// The inodes of the sockets in `state` whose address in `column` has this port.
fn find(state: &str, column: usize, port: u16) -> Vec<u64> {
    let (suffix, mut found) = (format!(":{port:04X}"), Vec::new());
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        for row in std::fs::read_to_string(table).unwrap_or_default().lines() {
            let row: Vec<&str> = row.split_whitespace().collect();
            if row.len() > 9 && row[3] == state && row[column].ends_with(&suffix) {
                found.extend(row[9].parse::<u64>());
            }
        }
    }
    found
}

fn owner(sockets: &[u64], among: impl IntoIterator<Item = Pid>) -> Option<Pid> {
    let is_one =
        |file: &processes::OpenFile| file.socket().is_some_and(|inode| sockets.contains(&inode));
    among
        .into_iter()
        .take_while(|_| !sockets.is_empty())
        .find(|pid| processes::open_files(*pid).iter().any(is_one))
}

/// One of these processes that waits for a connection to `port` to open.
pub fn connecting_to(port: u16, among: &[Pid]) -> Option<Pid> {
    owner(&find(CONNECTING, 2, port), among.iter().copied())
}

/// The process that listens on `port`, if it is this user's.
pub fn listening_on(port: u16) -> Option<Pid> {
    owner(&find(LISTENING, 1, port), processes::all())
}

/// How many attempts to connect have failed on this node.
pub fn failed_connections() -> u64 {
    let counters = std::fs::read_to_string("/proc/net/snmp").unwrap_or_default();
    let mut rows =
        counters.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next().into_iter().flatten().zip(rows.next().into_iter().flatten());
    columns
        .find(|(name, _)| *name == "AttemptFails")
        .and_then(|(_, count)| count.parse().ok())
        .unwrap_or(0)
}
