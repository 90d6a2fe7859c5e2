//! The connection by which an extra job says that it has started, and learns that it is to end.
//!
//! Its keys come from the [ticket](super::Secret::ticket). The job sends its id; the home then
//! sends a byte now and again, and another to let the job go.

use super::dial::{CONNECT_TIME, RETRY_EVERY, is_refusal};
use super::tls::{HANDSHAKE_TIME, Incoming, Outgoing, Purpose};
use super::{Keys, encode, receive};
use slurm_vllm_control::service::HOME_SILENCE;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

/// The variable in which the job gets the ticket.
pub const TICKET: &str = "SLURM_VLLM_TICKET";
const BEAT_EVERY: Duration = Duration::from_secs(4);
const LEAVING_TIME: Duration = Duration::from_secs(2);
const STAY: u8 = 0;
const GO: u8 = 1;

/// The home's hold on one job. Dropping it lets the job go.
pub struct Lifeline {
    held: oneshot::Sender<()>,
    has_left: oneshot::Receiver<()>,
}

impl Lifeline {
    /// False if the job may not have heard.
    pub async fn release(self) -> bool {
        drop(self.held);
        matches!(timeout(LEAVING_TIME, self.has_left).await, Ok(Ok(())))
    }
}

pub async fn accept(
    listener: TcpListener,
    keys: Keys,
    tell: impl Fn(u32, Lifeline) + Clone + Send + 'static,
) {
    keys.listen(Purpose::Agent, listener, move |stream| keep(stream, tell)).await
}

async fn keep(mut stream: Incoming, tell: impl FnOnce(u32, Lifeline)) -> io::Result<()> {
    let job = timeout(HANDSHAKE_TIME, receive(&mut stream)).await??;
    let ((held, mut released), (left, has_left)) = (oneshot::channel(), oneshot::channel());
    tell(job.ok_or(io::ErrorKind::UnexpectedEof)?, Lifeline { held, has_left });
    while timeout(BEAT_EVERY, &mut released).await.is_err() {
        stream.write_u8(STAY).await.and(stream.flush().await)?;
    }
    stream.write_u8(GO).await.and(stream.flush().await)?;
    timeout(LEAVING_TIME, stream.read_u8()).await??;
    let _ = left.send(());
    Ok(())
}

/// The job's end of it. True if the home has let the job go, and false if the home is gone.
pub async fn hold(keys: &Keys, addresses: &[SocketAddr], job: u32) -> bool {
    let Some(mut stream) = ring(keys, addresses, job).await else { return false };
    loop {
        match timeout(HOME_SILENCE, stream.read_u8()).await {
            Ok(Ok(STAY)) => {}
            Ok(Ok(_)) => {
                let _ = stream.write_u8(GO).await.and(stream.flush().await);
                return true;
            }
            _ => return false,
        }
    }
}

async fn ring(keys: &Keys, addresses: &[SocketAddr], job: u32) -> Option<Outgoing> {
    let attempt = async |address| -> io::Result<Outgoing> {
        let tcp = timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
        let mut stream = timeout(HANDSHAKE_TIME, keys.connect(Purpose::Agent, tcp)).await??;
        stream.write_all(&encode(&job)).await.and(stream.flush().await).map(|()| stream)
    };
    let began = Instant::now();
    loop {
        let mut all_refuse = true;
        for address in addresses {
            match attempt(*address).await {
                Ok(stream) => return Some(stream),
                Err(_) if began.elapsed() > HOME_SILENCE => return None,
                Err(error) => all_refuse &= is_refusal(&error),
            }
        }
        if all_refuse {
            return None;
        }
        sleep(RETRY_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::Secret;
    use crate::channel::testing::{listen, setup};
    use crate::channel::{agents, uplink};

    #[tokio::test]
    async fn a_job_tells_its_release_from_its_homes_end() {
        let (keys, (listener, address)) = (Keys::new(&Secret::generate().ticket()), listen().await);
        let (tell, mut rings) = tokio::sync::mpsc::unbounded_channel();
        let home = tokio::spawn(accept(listener, keys.clone(), move |job, line| {
            drop(tell.send((job, line)))
        }));
        let addresses = [address];
        let release = async { rings.recv().await.unwrap().1.release().await };
        assert_eq!(tokio::join!(hold(&keys, &addresses, 7), release), (true, true));

        let die = async {
            let (job, line) = rings.recv().await.unwrap();
            home.abort();
            (job, line)
        };
        let (was_released, (job, _line)) = tokio::join!(hold(&keys, &addresses, 8), die);
        assert_eq!((was_released, job), (false, 8));
        assert!(!hold(&keys, &addresses, 9).await);
    }

    #[tokio::test]
    async fn a_ticket_admits_no_agent() {
        let (secret, (listener, address)) = (Secret::generate(), listen().await);
        tokio::spawn(agents::accept(listener, Keys::new(&secret), setup().into(), |_, _, _| {}));
        assert!(uplink::open(Keys::new(&secret.ticket()), "n2", &[address]).await.is_err());
    }
}
