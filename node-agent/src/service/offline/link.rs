//! The connection to one run of one worker.

use super::feeder::{Mailbox, Message};
use super::frame::{self, Frame};
use crate::channel::Keys;
use crate::channel::tunnel::{self, Stream};
use crate::service::versions::Originals;
use slurm_vllm_gateway::{Files, SocketFile, Version};
use slurm_vllm_plan::ids::GroupId;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::{Notify, mpsc};

/// No event says that a socket has opened. The worker's own line wakes the link; between such
/// lines it knocks this often.
const KNOCK_EVERY: Duration = Duration::from_millis(500);
const OTHER_WEIGHTS: &str = "the model's files changed after the first instance began to load them";

pub enum Way {
    Here(SocketFile),
    Tunnel(Keys, SocketAddr),
}

pub struct Link {
    pub group: GroupId,
    pub run: u32,
    pub way: Way,
    pub wake: Arc<Notify>,
    pub feeder: Mailbox,
    pub files: Arc<Originals>,
    /// The model's files before any instance started.
    pub weights: Version,
}

impl Link {
    /// Whether the worker has died is for its agent to say, so this connects again and again.
    pub async fn keep_up(self) {
        let mut is_checked = self.weights.is_none();
        loop {
            if let Ok(stream) = self.connect().await {
                if !is_checked && self.files.version(None).await != self.weights {
                    return self.tell(Frame::new(frame::UNFIT, 0, OTHER_WEIGHTS));
                }
                is_checked = true;
                let _ = self.carry(stream).await;
                self.feeder.send(Message::Left { group: self.group, has_died: true });
            }
            let _ = tokio::time::timeout(KNOCK_EVERY, self.wake.notified()).await;
        }
    }

    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        Ok(match &self.way {
            Way::Here(socket) => Box::new(socket.connect().await?),
            Way::Tunnel(keys, agent) => {
                Box::new(tunnel::open(keys.clone(), *agent, self.group).await?)
            }
        })
    }

    fn tell(&self, frame: Frame) {
        self.feeder.send(Message::Worker { group: self.group, run: self.run, frame });
    }

    async fn carry(&self, stream: Box<dyn Stream>) -> io::Result<()> {
        let (reader, writer) = tokio::io::split(stream);
        let (mut reader, mut writer) = (BufReader::new(reader), BufWriter::new(writer));
        let (sender, mut outgoing) = mpsc::unbounded_channel::<Frame>();
        self.feeder.send(Message::Connected { group: self.group, sender });
        let reading = async {
            loop {
                self.tell(Frame::receive(&mut reader).await?);
            }
        };
        let writing = async {
            while let Some(frame) = outgoing.recv().await {
                writer.write_all(&frame.encode()).await?;
                if outgoing.is_empty() {
                    writer.flush().await?;
                }
            }
            Ok(())
        };
        tokio::select! {
            ended = reading => ended,
            ended = writing => ended,
        }
    }
}
