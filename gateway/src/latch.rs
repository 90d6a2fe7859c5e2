//! A flag that is set once, and that any number of tasks can wait for.
//!
//! A stream's task polls its latches at every token, so a poll that finds nothing new takes no
//! lock. tokio-util's `CancellationToken` takes two.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};

use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

#[derive(Clone, Default)]
pub struct Latch {
    is_set: Arc<AtomicBool>,
    waiters: Arc<Notify>,
}

impl Latch {
    pub fn set(&self) {
        self.is_set.store(true, SeqCst);
        self.waiters.notify_waiters();
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub fn wait(&self) -> Wait {
        Wait { latch: self.clone(), registered: None }
    }

    /// `None` if the latch is set before `work` is done. Then `work` is not polled again.
    pub async fn unless_set<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut wait) = (pin!(work), self.wait());
        std::future::poll_fn(|cx| {
            if !self.is_set()
                && let Poll::Ready(done) = work.as_mut().poll(cx)
            {
                return Poll::Ready(Some(done));
            }
            Pin::new(&mut wait).poll(cx).map(|()| None)
        })
        .await
    }
}

pub struct Wait {
    latch: Latch,
    registered: Option<(Waker, Pin<Box<OwnedNotified>>)>,
}

impl Future for Wait {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Wait { latch, registered } = self.get_mut();
        if !registered.as_ref().is_some_and(|(waker, _)| waker.will_wake(cx.waker())) {
            let mut notified = Box::pin(latch.waiters.clone().notified_owned());
            // Whatever this returns, the flag is read after it.
            let _ = notified.as_mut().poll(cx);
            *registered = Some((cx.waker().clone(), notified));
        }
        if latch.is_set() { Poll::Ready(()) } else { Poll::Pending }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    fn the_task_that_polled_last_is_woken() {
        let latch = Latch::default();
        let mut wait = latch.wait();
        let tasks: [Arc<Woken>; 2] = Default::default();
        let wakers = tasks.clone().map(Waker::from);
        let mut poll =
            |task: usize| Pin::new(&mut wait).poll(&mut Context::from_waker(&wakers[task]));
        assert_eq!([poll(0), poll(1), poll(1)], [Poll::Pending; 3]);
        latch.set();
        assert_eq!(tasks.map(|task| task.0.load(SeqCst)), [false, true]);
        assert_eq!(poll(1), Poll::Ready(()));
    }

    #[tokio::test]
    async fn work_does_not_start_once_it_is_set() {
        let latch = Latch::default();
        assert_eq!(latch.unless_set(async { 1 }).await, Some(1));
        latch.set();
        assert_eq!(latch.unless_set(async { 1 }).await, None);
    }
}
