//! TLS towards clients, and towards a vLLM that was itself given a certificate.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, rustls};

use crate::config::{ClientCerts, Tls};
use crate::error::Error;
use crate::transport::Io;

// Deprecated for its lack of post-quantum key exchange; the alternative is a large C library.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn unusable(file: &Path, reason: impl ToString) -> Error {
    Error::Tls { file: file.to_owned(), reason: reason.to_string() }
}

pub fn acceptor(tls: &Tls) -> Result<TlsAcceptor, Error> {
    let chain = certificates(&tls.cert_file)?;
    let key_file = tls.key_file.as_ref().unwrap_or(&tls.cert_file);
    // The parser's own message can quote a line of the key.
    let pem = std::fs::read(key_file).map_err(|error| unusable(key_file, error))?;
    let key = PrivateKeyDer::from_pem_slice(&pem).map_err(|_| {
        unusable(key_file, "it holds no unencrypted PEM private key; give one with --ssl-keyfile")
    })?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| unusable(&tls.cert_file, error))?
        .with_client_cert_verifier(client_verifier(tls)?)
        .with_single_cert(chain, key)
        .map_err(|error| unusable(key_file, format!("{error}; give the certificate's own key")))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    Ok(Arc::new(config).into())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let pem = std::fs::read(file).map_err(|error| unusable(file, error))?;
    CertificateDer::pem_slice_iter(&pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(file, "it is not a certificate in PEM format"))
}

fn client_verifier(tls: &Tls) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let ca_file = match (tls.client_certs, &tls.ca_file) {
        (ClientCerts::None, _) | (ClientCerts::Optional, None) => {
            return Ok(WebPkiClientVerifier::no_client_auth());
        }
        (ClientCerts::Required, None) => {
            let reason = "client certificates are required, so give --ssl-ca-certs as well";
            return Err(unusable(&tls.cert_file, reason));
        }
        (_, Some(file)) => file,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(ca_file)?);
    let mut builder = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider());
    if tls.client_certs == ClientCerts::Optional {
        builder = builder.allow_unauthenticated();
    }
    builder.build().map_err(|error| unusable(ca_file, error))
}

pub async fn connect_unverified(stream: TcpStream) -> io::Result<Box<dyn Io>> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate))
        .with_no_client_auth();
    let name = ServerName::from(stream.peer_addr()?.ip());
    Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(name, stream).await?))
}

/// We call a process that we started, by address; its certificate names some public host.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
