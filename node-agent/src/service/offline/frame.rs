//! What the supervisor, the workers and a script's `LLM` say to each other. The other side is
//! `python/slurm_vllm_offline/frames.py`, which also says what each kind means.

use slurm_vllm_control::feed::Gauges;
use std::io::{self, Read};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The kind, an id and the payload's length, with the low byte first.
const HEADER: usize = 13;

pub const START: u8 = b'S';
pub const READY: u8 = b'Y';
pub const UNFIT: u8 = b'U';
pub const TASK: u8 = b'T';
pub const CANCEL: u8 = b'X';
pub const ANSWER: u8 = b'A';
pub const FAILURE: u8 = b'F';
pub const REFUSAL: u8 = b'R';
pub const GAUGES: u8 = b'G';
pub const CALL: u8 = b'C';
pub const STATE: u8 = b'J';
pub const SHARE: u8 = b'H';
pub const DONE: u8 = b'D';

#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    pub kind: u8,
    pub id: u64,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn new(kind: u8, id: u64, payload: impl Into<Vec<u8>>) -> Self {
        Self { kind, id, payload: payload.into() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_le_bytes();
        [&[self.kind], &self.id.to_le_bytes()[..], &length, &self.payload].concat()
    }

    /// With room for the payload.
    fn announced(header: [u8; HEADER]) -> Self {
        Self::new(header[0], number(&header[1..9]), vec![0; number(&header[9..]) as usize])
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header)?;
        let mut frame = Self::announced(header);
        from.read_exact(&mut frame.payload).map(|()| frame)
    }

    pub async fn receive(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header).await?;
        let mut frame = Self::announced(header);
        from.read_exact(&mut frame.payload).await.map(|_| frame)
    }

    pub fn gauges(&self) -> Gauges {
        let mut numbers = self.payload.chunks(8).map(number);
        let [running, waiting, prompt_tokens, generated_tokens] =
            std::array::from_fn(|_| numbers.next().unwrap_or(0));
        Gauges { running, waiting, prompt_tokens, generated_tokens }
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The payload of [`READY`].
#[derive(serde::Deserialize)]
pub struct Ready {
    /// The most sequences that the engine runs at once.
    pub batch: u64,
    /// The model's commit on the hub, if it is from there.
    pub commit: Option<String>,
    /// The last change of state that it has made.
    pub call: u64,
}
