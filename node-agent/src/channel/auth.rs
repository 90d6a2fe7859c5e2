//! Both ends prove that they know the service's secret, without sending it.

use crate::host::os;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use std::io;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// How long a stranger may hold a connection before proving anything.
pub const PROOF_TIME: Duration = Duration::from_secs(20);

pub type Token = [u8; 32];

#[derive(Clone)]
pub struct Secret(String);

/// What a process needs to make and accept a service's connections.
#[derive(Clone)]
pub struct Keys(pub(super) Secret);

impl Keys {
    pub fn new(secret: &Secret) -> Self {
        Self(secret.clone())
    }

    pub fn share_token(&self) -> Token {
        self.0.token("share", &[])
    }
}

impl Secret {
    pub fn generate() -> Self {
        Self(os::hex(&os::random::<32>()))
    }

    pub fn from_text(text: String) -> Self {
        Self(text)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn mac(&self, purpose: &str, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac =
            Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes any key");
        mac.update(purpose.as_bytes());
        parts.iter().for_each(|part| mac.update(part));
        mac
    }

    /// A key for one purpose, which gives nothing away about the secret.
    pub fn token(&self, purpose: &str, parts: &[&[u8]]) -> Token {
        self.mac(purpose, parts).finalize().into_bytes().into()
    }

    /// Reads a token and compares it in constant time.
    pub async fn expect(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        purpose: &str,
        parts: &[&[u8]],
    ) -> io::Result<()> {
        let mut token = Token::default();
        stream.read_exact(&mut token).await?;
        let refused = |_| {
            io::Error::new(io::ErrorKind::PermissionDenied, "the peer does not know the secret")
        };
        self.mac(purpose, parts).verify_slice(&token).map_err(refused)
    }

    pub async fn greet_supervisor(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let (ours, mut theirs) = (os::random::<32>(), Token::default());
        stream.write_all(&ours).await?;
        stream.read_exact(&mut theirs).await?;
        self.expect(stream, "supervisor", &[&ours, &theirs]).await?;
        stream.write_all(&self.token("agent", &[&ours, &theirs])).await
    }

    pub async fn greet_agent(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let (mut theirs, ours) = (Token::default(), os::random::<32>());
        stream.read_exact(&mut theirs).await?;
        stream.write_all(&[ours, self.token("supervisor", &[&theirs, &ours])].concat()).await?;
        self.expect(stream, "agent", &[&theirs, &ours]).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn meet(agent: &Secret, supervisor: &Secret) -> (bool, bool) {
        let (mut near, mut far) = tokio::io::duplex(256);
        let (a, b) =
            tokio::join!(async move { agent.greet_supervisor(&mut near).await }, async move {
                supervisor.greet_agent(&mut far).await
            },);
        (a.is_ok(), b.is_ok())
    }

    #[tokio::test]
    async fn only_the_same_secret_is_accepted_by_either_side() {
        let secret = Secret::generate();
        assert_eq!(meet(&secret, &secret).await, (true, true));
        assert_eq!(meet(&secret, &Secret::generate()).await, (false, false));
    }
}
