//! What the supervisor and its agents say to each other: a handshake, then lines of JSON.

pub mod agents;
pub mod auth;
pub mod notes;
pub mod tunnel;

pub use auth::{Keys, Secret};

use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::time::Duration;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

/// Holds an environment, or the list of a copy's files.
const MAX_MESSAGE: u64 = 64 << 20;

/// The variables that tell an agent where its supervisor is.
pub const SECRET: &str = "SLURM_VLLM_SECRET";
pub const SUPERVISOR: &str = "SLURM_VLLM_SUPERVISOR";

/// What the supervisor writes between messages to show that it runs. JSON allows it there.
pub const PULSE: u8 = b' ';
pub const PULSE_EVERY: Duration = Duration::from_secs(2);
/// The least time for which heartbeats may go unacknowledged before the supervisor's node counts
/// as gone.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(20);

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages are plain data");
    line.push(b'\n');
    line
}

/// The next message, or `None` when the other side has closed. Not safe to cancel.
pub async fn receive<T: DeserializeOwned>(
    reader: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    if reader.take(MAX_MESSAGE).read_until(b'\n', &mut line).await? == 0 {
        return Ok(None);
    }
    // The error would quote the message, which may hold a secret.
    serde_json::from_slice(&line).map_err(|_| {
        io::Error::other(
            "a message could not be read; is the same slurm-vllm installed on every node?",
        )
    })
}

/// Writes messages until their sender is dropped or the connection fails.
pub async fn send_all<T: Serialize>(
    mut writer: impl AsyncWrite + Unpin,
    mut messages: mpsc::UnboundedReceiver<T>,
) {
    let mut batch = Vec::new();
    while messages.recv_many(&mut batch, 256).await > 0 {
        let bytes: Vec<u8> = batch.drain(..).flat_map(|message| encode(&message)).collect();
        if writer.write_all(&bytes).await.is_err() {
            return;
        }
    }
    let _ = writer.shutdown().await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use slurm_vllm_control::messages::{FromAgent, LaunchId};

    fn read(bytes: &[u8]) -> io::Result<Option<FromAgent>> {
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(receive(&mut &bytes[..]))
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]

        #[test]
        fn any_output_arrives_byte_for_byte(bytes: Vec<u8>) {
            let id = LaunchId { group: 1, index: 2, run: 3 };
            let sent = FromAgent::Output { id, is_stderr: true, text: slurm_vllm_plan::text::from_bytes(&bytes) };
            let Some(FromAgent::Output { text, .. }) = read(&encode(&sent)).unwrap() else { panic!() };
            prop_assert_eq!(slurm_vllm_plan::text::to_bytes(&text), bytes);
        }

        #[test]
        fn a_cut_message_is_an_error_that_does_not_quote_it(cut in 1..40usize, noise: Vec<u8>) {
            let whole = encode(&FromAgent::Refused { reason: "secret-value".repeat(4), contested: false });
            let damaged = [&whole[..cut], b"\x00", &noise].concat();
            prop_assert!(!read(&damaged).unwrap_err().to_string().contains("secret"));
        }
    }
}
