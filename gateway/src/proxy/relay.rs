//! An answer's body on its way from a replica to the client.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tracing::debug;

use crate::answer::{ERROR_EVENT, error_json, names_dead_engine};
use crate::fleet::Assignment;
use crate::proxy::poison::Poison;
use crate::request::Kind;
use crate::routing::stored::IdWatch;
use crate::upstream::link::Link;

pub struct Relay {
    /// Read ahead, to be sure that the replica was answering before the client heard anything.
    first: Option<Bytes>,
    body: Incoming,
    /// `None` once the answer has been broken off.
    link: Option<Link>,
    assignment: Assignment,
    gone: Pin<Box<WaitForCancellationFutureOwned>>,
    is_event_stream: bool,
    /// The last two bytes sent, which tell whether an event is half written.
    tail: [u8; 2],
    id_watch: Option<IdWatch>,
    /// Holds the request's hash and when it was sent, until the answer ends or its server dies.
    poison: Option<(Arc<Poison>, u64, Instant)>,
    phase: Phase,
}

#[derive(PartialEq)]
enum Phase {
    Relaying,
    Complete,
    /// hyper drops what it has not yet written when a body fails, so it first gets a turn to write.
    Flushing,
    Failed,
}

impl Relay {
    pub fn new(
        first: Option<Bytes>,
        body: Incoming,
        link: Link,
        assignment: Assignment,
        is_event_stream: bool,
    ) -> Relay {
        Relay {
            phase: if first.is_some() { Phase::Relaying } else { Phase::Complete },
            first,
            body,
            link: Some(link),
            gone: Box::pin(assignment.replica.gone.clone().cancelled_owned()),
            assignment,
            is_event_stream,
            tail: *b"\n\n",
            id_watch: None,
            poison: None,
        }
    }

    pub fn watch_id(&mut self, watch: impl FnOnce(u32) -> IdWatch) {
        self.id_watch = Some(watch(self.assignment.replica.serial));
    }

    pub fn watch_death(&mut self, poison: Arc<Poison>, request: u64, sent_at: Instant) {
        self.poison = Some((poison, request, sent_at));
    }

    fn note_death(&mut self) {
        self.assignment.replica.note_death();
        if let Some((poison, request, sent_at)) = self.poison.take() {
            poison.note_death(request, sent_at, self.assignment.replica.excused.clone());
        }
    }

    fn pass_on(&mut self, piece: Bytes) -> Frame<Bytes> {
        self.id_watch.take_if(|watch| watch.feed(&piece));
        for &byte in &piece[piece.len().saturating_sub(2)..] {
            self.tail = [self.tail[1], byte];
        }
        Frame::data(piece)
    }

    fn error_event(&self) -> Frame<Bytes> {
        let message = format!(
            "replica {} stopped in the middle of this answer; send the request again",
            self.assignment.replica.number
        );
        let error = error_json(StatusCode::BAD_GATEWAY, &message);
        let separator = if self.tail == *b"\n\n" { "" } else { "\n\n" };
        Frame::data(format!("{separator}data: {error}\n\n").into())
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        if let Some(first) = this.first.take() {
            return Poll::Ready(Some(Ok(this.pass_on(first))));
        }
        loop {
            match this.phase {
                Phase::Relaying => {}
                Phase::Complete => return Poll::Ready(None),
                Phase::Flushing => {
                    this.phase = Phase::Failed;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Phase::Failed => {
                    return Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into())));
                }
            }
            match Pin::new(&mut this.body).poll_frame(cx) {
                Poll::Ready(None) => this.phase = Phase::Complete,
                Poll::Ready(Some(Ok(frame))) => {
                    if let Ok(piece) = frame.into_data() {
                        if piece.starts_with(ERROR_EVENT) && names_dead_engine(&piece) {
                            this.note_death();
                        } else if this.assignment.kind == Kind::Work {
                            this.assignment.replica.note_progress();
                        }
                        return Poll::Ready(Some(Ok(this.pass_on(piece))));
                    }
                }
                Poll::Pending if this.gone.as_mut().poll(cx).is_pending() => {
                    return Poll::Pending;
                }
                Poll::Pending | Poll::Ready(Some(Err(_))) => {
                    this.phase = Phase::Flushing;
                    debug!(replica = this.assignment.replica.number, "an answer has broken off");
                    this.link = None;
                    this.note_death();
                    if this.is_event_stream && this.body.size_hint().exact().is_none() {
                        return Poll::Ready(Some(Ok(this.error_event())));
                    }
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && (self.phase == Phase::Complete || self.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().map_or(0, |first| first.len() as u64);
        self.body
            .size_hint()
            .exact()
            .map_or_else(SizeHint::new, |rest| SizeHint::with_exact(first + rest))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some((poison, request, _)) = self.poison.take().filter(|_| self.is_end_stream()) {
            poison.acquit(request);
        }
        if let Some(link) = self.link.take() {
            self.assignment.replica.keep_idle(link);
        }
    }
}
