//! Messages that arrive once and in order, over one connection after another.
//!
//! Each message has a number, and its sender keeps it until the peer acknowledges that number. A
//! new connection starts with all that is still kept, and the peer skips what it has had.

use super::{MAX_MESSAGE, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncBufRead, AsyncWrite};

/// Small messages are gathered into writes of this size.
const BATCH_BYTES: usize = 64 << 10;
/// So much is acknowledged at once, so that a busy sender need not keep much.
const ACKNOWLEDGE_BYTES: usize = 256 << 10;

pub trait Stream: AsyncBufRead + AsyncWrite + Unpin {}
impl<T: AsyncBufRead + AsyncWrite + Unpin> Stream for T {}

/// One line on the connection.
#[derive(Serialize, Deserialize)]
enum Frame<T> {
    /// Messages are numbered from 0.
    Message(u64, T),
    /// How many messages have arrived.
    Ack(u64),
    End,
}

#[derive(Debug, PartialEq)]
pub enum Event<T> {
    Message(T),
    /// The peer has ended the session.
    End,
    /// The session has no connection until it is given another.
    Disconnected(Cause),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    /// The peer closed the connection, or its kernel did so when it died.
    Closed,
    /// By the peer's kernel, or by something on the way.
    Reset,
    /// The network failed, which says nothing about the peer.
    Network,
    /// The peer sent something that is no message of this release.
    Unreadable,
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => Self::Closed,
            // TLS reports damaged data as invalid, and drops the connection.
            ErrorKind::ConnectionReset | ErrorKind::InvalidData => Self::Reset,
            _ => Self::Network,
        }
    }
}

pub struct Session<S> {
    /// The frames that the peer has not acknowledged. The first has the number `acknowledged`.
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
    acknowledged: u64,
    received: u64,
    has_heard: bool,
    is_ending: bool,
    connection: Option<Connection<S>>,
}

struct Connection<S> {
    stream: S,
    /// The part of a frame that has arrived.
    line: Vec<u8>,
    unacknowledged_bytes: usize,
    owes_ack: bool,
    /// The bytes that are being written.
    batch: VecDeque<u8>,
    /// The number of the first message that has not been put into a batch.
    next: u64,
    has_sent_end: bool,
    /// The kernel reports an error once. If a write got it, a read sees only the end of the stream.
    write_failure: Option<Cause>,
}

impl<S: Stream> Session<S> {
    pub fn new() -> Self {
        Self {
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            acknowledged: 0,
            received: 0,
            has_heard: false,
            is_ending: false,
            connection: None,
        }
    }

    /// Goes on over `stream`, beginning with the bytes of `greeting`, and closes any older one.
    pub fn attach(&mut self, stream: S, greeting: Vec<u8>) {
        self.connection = Some(Connection {
            stream,
            line: Vec::new(),
            unacknowledged_bytes: 0,
            owes_ack: true,
            batch: greeting.into(),
            next: 0,
            has_sent_end: false,
            write_failure: None,
        });
    }

    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    /// Queues a message. Writing happens while [`Self::next`] is awaited.
    pub fn send(&mut self, message: &impl Serialize) {
        let frame = encode(&Frame::Message(self.acknowledged + self.backlog.len() as u64, message));
        self.backlog_bytes += frame.len();
        self.backlog.push_back(frame);
    }

    /// Queues an acknowledgement, which also shows the peer that this side runs.
    pub fn acknowledge(&mut self) {
        self.connection.iter_mut().for_each(|connection| connection.owes_ack = true);
    }

    /// Queues the end of the session, after all messages.
    pub fn end(&mut self) {
        self.is_ending = true;
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    /// Whether any byte has arrived since the last call.
    pub fn take_heard(&mut self) -> bool {
        std::mem::take(&mut self.has_heard)
    }

    /// Writes what is queued and waits for an event; for ever, if there is no connection. Safe to
    /// cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Event<T> {
        std::future::poll_fn(|context| {
            let Some(mut connection) = self.connection.take() else { return Poll::Pending };
            let polled = self.poll_event(&mut connection, context);
            if !matches!(polled, Poll::Ready(Err(_))) {
                self.connection = Some(connection);
            }
            polled.map(|event| event.unwrap_or_else(Event::Disconnected))
        })
        .await
    }

    fn poll_event<T: DeserializeOwned>(
        &mut self,
        connection: &mut Connection<S>,
        context: &mut Context,
    ) -> Poll<Result<Event<T>, Cause>> {
        loop {
            // What the peer sent before a failure is still read.
            if connection.write_failure.is_none()
                && let Poll::Ready(Err(error)) = self.poll_write(connection, context)
            {
                connection.write_failure = Some(error.into());
            }
            let line = ready!(self.poll_line(connection, context))
                .map_err(|cause| connection.write_failure.unwrap_or(cause))?;
            connection.unacknowledged_bytes += line.len();
            connection.owes_ack |= connection.unacknowledged_bytes >= ACKNOWLEDGE_BYTES;
            match serde_json::from_slice(&line) {
                Ok(Frame::Message(number, _)) if number < self.received => {}
                Ok(Frame::Message(number, message)) if number == self.received => {
                    self.received += 1;
                    return Poll::Ready(Ok(Event::Message(message)));
                }
                Ok(Frame::Ack(count)) => self.forget_up_to(count),
                Ok(Frame::End) => return Poll::Ready(Ok(Event::End)),
                Ok(Frame::Message(..)) | Err(_) => return Poll::Ready(Err(Cause::Unreadable)),
            }
        }
    }

    fn forget_up_to(&mut self, count: u64) {
        while self.acknowledged < count
            && let Some(frame) = self.backlog.pop_front()
        {
            self.acknowledged += 1;
            self.backlog_bytes -= frame.len();
        }
    }

    fn poll_line(
        &mut self,
        connection: &mut Connection<S>,
        context: &mut Context,
    ) -> Poll<Result<Vec<u8>, Cause>> {
        while connection.line.last() != Some(&b'\n') {
            let bytes = ready!(Pin::new(&mut connection.stream).poll_fill_buf(context))?;
            let Some(part) = bytes.split_inclusive(|byte| *byte == b'\n').next() else {
                return Poll::Ready(Err(Cause::Closed));
            };
            let length = part.len();
            connection.line.extend_from_slice(part);
            Pin::new(&mut connection.stream).consume(length);
            self.has_heard = true;
            if connection.line.len() as u64 > MAX_MESSAGE {
                return Poll::Ready(Err(Cause::Unreadable));
            }
        }
        Poll::Ready(Ok(std::mem::take(&mut connection.line)))
    }

    fn poll_write(
        &self,
        connection: &mut Connection<S>,
        context: &mut Context,
    ) -> Poll<io::Result<()>> {
        loop {
            if connection.batch.is_empty() {
                connection.batch = self.next_batch(connection).into();
            }
            let stream = Pin::new(&mut connection.stream);
            if connection.batch.is_empty() {
                return stream.poll_flush(context);
            }
            match ready!(stream.poll_write(context, connection.batch.as_slices().0))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => drop(connection.batch.drain(..written)),
            }
        }
    }

    fn next_batch(&self, connection: &mut Connection<S>) -> Vec<u8> {
        let mut batch = Vec::new();
        if std::mem::take(&mut connection.owes_ack) {
            connection.unacknowledged_bytes = 0;
            batch = encode(&Frame::<()>::Ack(self.received));
        }
        connection.next = connection.next.max(self.acknowledged);
        while batch.len() < BATCH_BYTES
            && let Some(frame) = self.backlog.get((connection.next - self.acknowledged) as usize)
        {
            batch.extend_from_slice(frame);
            connection.next += 1;
        }
        if batch.is_empty() && self.is_ending && !connection.has_sent_end {
            connection.has_sent_end = true;
            batch = encode(&Frame::<()>::End);
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::testing::{Pipe, pipe};
    use proptest::prelude::*;
    use std::task::Waker;

    /// A session, with the count of messages that it was given and those that it has delivered.
    struct Side(Session<Pipe>, u32, Vec<u32>);

    impl Side {
        fn step(&mut self) {
            let next = std::pin::pin!(self.0.next());
            match next.poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Event::Message(number)) => self.2.push(number),
                Poll::Ready(event) => panic!("{event:?}"),
                Poll::Pending => {}
            }
        }
    }

    /// The pipe holds less than two frames, so a new one cuts most frames in two.
    fn reconnect([near, far]: &mut [Side; 2]) {
        let ends = pipe(24);
        near.0.attach(ends.0, Vec::new());
        far.0.attach(ends.1, Vec::new());
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]

        #[test]
        fn messages_arrive_once_and_in_order_wherever_connections_break(
            schedule in prop::collection::vec((0..2usize, 0..10u8), 0..200),
        ) {
            let mut sides = [(); 2].map(|()| Side(Session::new(), 0, Vec::new()));
            for (at, action) in schedule {
                let side = &mut sides[at];
                match action {
                    0 => reconnect(&mut sides),
                    1 => side.0.acknowledge(),
                    2..5 => {
                        side.0.send(&side.1);
                        side.1 += 1;
                    }
                    _ => side.step(),
                }
            }
            reconnect(&mut sides);
            for _ in 0..400 {
                for side in &mut sides {
                    side.0.acknowledge();
                    side.step();
                }
            }
            for (sender, receiver) in [(0, 1), (1, 0)] {
                prop_assert_eq!(&sides[receiver].2, &Vec::from_iter(0..sides[sender].1));
                prop_assert_eq!(sides[sender].0.backlog_bytes(), 0);
            }
        }
    }

    #[tokio::test]
    async fn the_end_comes_after_every_message() {
        let ((near, far), mut sender, mut receiver) = (pipe(8), Session::new(), Session::new());
        sender.attach(near, Vec::new());
        receiver.attach(far, Vec::new());
        sender.send(&7);
        sender.end();
        tokio::spawn(async move { sender.next::<u32>().await });
        assert_eq!(receiver.next().await, Event::Message(7));
        assert_eq!(receiver.next::<u32>().await, Event::End);
    }

    #[tokio::test]
    async fn a_gap_or_a_damaged_frame_is_unreadable() {
        for bytes in [encode(&Frame::Message(1, 7)), b"{\"Mess\n".into()] {
            let ((near, mut far), mut session) = (pipe(64), Session::new());
            session.attach(near, Vec::new());
            tokio::io::AsyncWriteExt::write_all(&mut far, &bytes).await.unwrap();
            assert_eq!(session.next::<u32>().await, Event::Disconnected(Cause::Unreadable));
        }
    }
}
