//! TLS 1.3 between the processes of one service.
//!
//! Each of them derives the same Ed25519 key from the service's secret, presents it as a raw public
//! key (RFC 7250), and accepts no other. No certificate is involved, so no clock or host name is.

use super::Secret;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName,
    ServerConfig, SignatureScheme,
};
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::{TlsAcceptor, TlsConnector, rustls};
use tracing::debug;

/// How long a stranger may hold a connection.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// After a failed accept, as when no descriptor is left. No event says when one is free again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub type Outgoing = tokio_rustls::client::TlsStream<TcpStream>;
pub type Incoming = tokio_rustls::server::TlsStream<TcpStream>;

/// What a connection is for. Both ends name it in the handshake, so one that reaches another of
/// the service's ports is refused.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Agent,
    Tunnel,
    Files,
}

/// What a process needs to make and accept a service's connections.
#[derive(Clone)]
pub struct Keys(Arc<[(Arc<ClientConfig>, Arc<ServerConfig>); 3]>);

impl Keys {
    pub fn new(secret: &Secret) -> Self {
        let key = key_pair(secret);
        Self::trusting(key.cert[0].clone(), key)
    }

    fn trusting(peer: CertificateDer<'static>, own: Arc<CertifiedKey>) -> Self {
        // Deprecated for its lack of post-quantum key exchange; the alternative is a large C library.
        #[allow(deprecated)]
        let defaults = ring::default_provider();
        // The default, P-384, costs each end 2 ms for every connection.
        let kx_groups = vec![ring::kx_group::X25519];
        let provider = Arc::new(CryptoProvider { kx_groups, ..defaults });
        let pinned =
            Arc::new(PinnedKey { peer, algorithms: provider.signature_verification_algorithms });
        let versions = &[&rustls::version::TLS13];
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)
            .expect("ring has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(pinned.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                own.clone(),
            )));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(pinned)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        // In the order of `Purpose`.
        Self(Arc::new(["agent", "tunnel", "files"].map(|purpose| {
            let (mut client, mut server) = (client.clone(), server.clone());
            client.alpn_protocols = vec![purpose.into()];
            server.alpn_protocols = vec![purpose.into()];
            (Arc::new(client), Arc::new(server))
        })))
    }

    /// Fails with `InvalidData` if the peer is not this service's listener for `purpose`.
    pub(super) async fn connect(&self, purpose: Purpose, tcp: TcpStream) -> io::Result<Outgoing> {
        tcp.set_nodelay(true)?;
        TlsConnector::from(self.0[purpose as usize].0.clone()).connect(any_name(), tcp).await
    }

    /// For a blocking socket. The handshake happens at the first read or write.
    pub(super) fn client(&self, purpose: Purpose) -> io::Result<ClientConnection> {
        ClientConnection::new(self.0[purpose as usize].0.clone(), any_name())
            .map_err(io::Error::other)
    }

    /// Runs `handle` for each peer that proves the key. Each has a task of its own, so none holds
    /// up another, and all of them end when this future is dropped.
    pub(super) async fn listen<F>(
        self,
        purpose: Purpose,
        listener: TcpListener,
        handle: impl FnOnce(Incoming) -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = io::Result<()>> + Send,
    {
        let acceptor = TlsAcceptor::from(self.0[purpose as usize].1.clone());
        let mut tasks = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = tasks.join_next() => continue,
            };
            let Ok((tcp, peer)) = accepted else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let _ = tcp.set_nodelay(true);
            // Boxed, so that its room is given back while the connection lasts.
            let handshake = Box::pin(tokio::time::timeout(HANDSHAKE_TIME, acceptor.accept(tcp)));
            let handle = handle.clone();
            tasks.spawn(async move {
                let handling = match handshake.await.unwrap_or_else(|late| Err(late.into())) {
                    Ok(stream) => handle(stream),
                    Err(error) => return debug!(?purpose, %peer, %error, "no TLS handshake"),
                };
                if let Err(error) = handling.await {
                    debug!(?purpose, %peer, %error, "a connection failed");
                }
            });
        }
    }
}

fn key_pair(secret: &Secret) -> Arc<CertifiedKey> {
    let pkcs8 = [PKCS8_PREFIX, &secret.derive("tls")].concat();
    let key = ring::sign::any_eddsa_type(&pkcs8.into()).expect("any 32 bytes are an Ed25519 key");
    let public = key.public_key().expect("ring gives the public key").to_vec();
    Arc::new(CertifiedKey::new(vec![public.into()], key))
}

/// rustls asks for the server's name. An address is never sent, and ours is never checked.
fn any_name() -> ServerName<'static> {
    ServerName::IpAddress(Ipv4Addr::UNSPECIFIED.into())
}

/// Accepts a peer that has the private half of one public key.
#[derive(Debug)]
struct PinnedKey {
    peer: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verified<T> = Result<T, rustls::Error>;

impl PinnedKey {
    fn check_key(&self, presented: &CertificateDer) -> Verified<()> {
        if *presented == self.peer { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }

    fn check_signature(
        &self,
        message: &[u8],
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        let key = self.peer.as_ref().into();
        rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &key,
            signature,
            &self.algorithms,
        )
    }
}

/// The methods that the traits for a client's and a server's key have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Verified<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Verified<HandshakeSignatureValid> {
            self.check_signature(message, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for PinnedKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        self.check_key(presented).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for PinnedKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Verified<ClientCertVerified> {
        self.check_key(presented).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::testing::listen;
    use std::net::SocketAddr;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    /// A listener that says "welcome" to each peer that it accepts.
    async fn greeter(keys: Keys) -> SocketAddr {
        let (listener, address) = listen().await;
        tokio::spawn(keys.listen(Purpose::Agent, listener, |mut stream| async move {
            stream.write_all(b"welcome").await?;
            stream.shutdown().await
        }));
        address
    }

    async fn visit(keys: &Keys, purpose: Purpose, address: SocketAddr) -> io::Result<String> {
        let mut stream = keys.connect(purpose, TcpStream::connect(address).await?).await?;
        let mut greeting = String::new();
        stream.read_to_string(&mut greeting).await.map(|_| greeting)
    }

    #[tokio::test]
    async fn each_side_refuses_a_peer_without_the_secret() {
        let secret = Secret::generate();
        let (keys, ours, other) =
            (Keys::new(&secret), key_pair(&secret), key_pair(&Secret::generate()));
        let genuine = greeter(keys.clone()).await;
        assert_eq!(visit(&keys, Purpose::Agent, genuine).await.unwrap(), "welcome");

        // Both impostors accept our key, so it is our side that refuses. The second shows our
        // public key, which anyone can get from a listener, but cannot sign with it.
        let copied = Arc::new(CertifiedKey::new(ours.cert.clone(), other.key.clone()));
        for own in [other, copied] {
            let impostor = Keys::trusting(ours.cert[0].clone(), own);
            assert!(visit(&impostor, Purpose::Agent, genuine).await.is_err());
            let error = visit(&keys, Purpose::Agent, greeter(impostor).await).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
    }

    #[tokio::test]
    async fn a_connection_for_another_purpose_is_refused() {
        let keys = Keys::new(&Secret::generate());
        let error = visit(&keys, Purpose::Files, greeter(keys.clone()).await).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[tokio::test]
    async fn strangers_get_nothing_and_hold_nobody_up() {
        const ALERT_BYTES: usize = 7;
        let keys = Keys::new(&Secret::generate());
        let address = greeter(keys.clone()).await;
        let mut silent = TcpStream::connect(address).await.unwrap();
        let mut talker = TcpStream::connect(address).await.unwrap();
        talker.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        assert!(talker.read_to_end(&mut Vec::new()).await.unwrap() <= ALERT_BYTES);
        assert_eq!(visit(&keys, Purpose::Agent, address).await.unwrap(), "welcome");

        tokio::time::pause();
        assert_eq!(silent.read_to_end(&mut Vec::new()).await.unwrap(), 0);
    }
}
