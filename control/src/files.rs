//! What the supervisor asks of an agent about files. Each request has one answer.

use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileRequest {
    Look(Vec<String>),
    Checksums(Vec<String>),
    /// How much may be written below each of these folders.
    Room(Vec<String>),
    /// Takes this folder for all copies, in place of any other.
    TakeRoot(String),
    /// Reserves room for what the node lacks of a copy. A reader also starts to serve its share.
    Prepare(Box<Update>),
    /// Gets what the node lacks from these readers.
    Fetch(Vec<SocketAddr>),
    /// Puts the prepared update in place.
    Commit,
    Abandon,
    /// Removes the copy with this name.
    Remove(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileAnswer {
    Places(Vec<Option<Place>>),
    Checksums(Vec<Option<String>>),
    /// Each folder that the user can write to, with its free bytes.
    Room(Vec<Option<(Place, u64)>>),
    /// False if another service has the folder.
    Taken(bool),
    Prepared {
        lacking_files: usize,
        lacking_bytes: u64,
        port: Option<u16>,
    },
    Done,
}

/// All that one copy is to hold on one node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Update {
    /// The name of its folder in the root.
    pub copy: String,
    pub entries: Vec<Entry>,
    /// The node's place among those that read the originals, if it is one.
    pub own_index: Option<usize>,
    pub reader_count: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Its path in the copy.
    pub name: String,
    /// The original, and its stamp on the script's node.
    pub origin: String,
    pub stamp: Stamp,
    /// What to link to, if the node has the file already.
    pub link: Option<String>,
    /// The stamp of the node's own file at `origin`, if that is equal but not the same.
    pub twin: Option<Stamp>,
}

/// Differs whenever a file has been written or replaced.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub device: u64,
    pub inode: u64,
    pub modified: (i64, i64),
    pub changed: (i64, i64),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub stamp: Stamp,
    /// The running kernel, within which a device and an inode name one file.
    pub boot: String,
    /// The file's name among all nodes, if it is on a network file system.
    pub on_network: Option<String>,
}

impl Place {
    pub fn is_same(&self, other: &Self) -> bool {
        let here = |place: &Self| (place.stamp.device, place.stamp.inode);
        self.boot == other.boot && here(self) == here(other)
            || self.on_network.is_some() && self.on_network == other.on_network
    }

    pub fn is_on_network(&self) -> bool {
        self.on_network.is_some()
    }
}
