//! vLLM's `--ssl-*` flags.

use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{CertifiedKey, KeyPair};
use slurm_vllm_gateway::{ClientCerts, Config, Gateway, Tls, Upstream, probe};
use tempfile::TempDir;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use crate::support::*;

struct Identity {
    pair: CertifiedKey<KeyPair>,
    folder: TempDir,
}

impl Identity {
    fn new() -> Identity {
        let pair = rcgen::generate_simple_self_signed(["vllm.test".to_owned()]).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (cert, key) = (pair.cert.pem(), pair.signing_key.serialize_pem());
        for (name, text) in [("both", format!("{cert}{key}")), ("cert", cert), ("key", key)] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        Identity { pair, folder }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn tls(&self) -> Tls {
        Tls {
            cert_file: self.file("cert"),
            key_file: Some(self.file("key")),
            ca_file: None,
            client_certs: ClientCerts::None,
        }
    }
}

fn secured(tls: Tls) -> Config {
    Config { tls: Some(tls), ..config() }
}

async fn is_served(gateway: &Gateway, server: &Identity, client: Option<&Identity>) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add(server.pair.cert.der().clone()).unwrap();
    #[allow(deprecated)]
    let builder =
        ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let builder =
        builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match client {
        None => builder.with_no_client_auth(),
        Some(Identity { pair, .. }) => {
            let key = PrivateKeyDer::try_from(pair.signing_key.serialize_der()).unwrap();
            builder.with_client_auth_cert(vec![pair.cert.der().clone()], key).unwrap()
        }
    };
    let connector = TlsConnector::from(Arc::new(config));
    let stream =
        soon(connector.connect("vllm.test".try_into().unwrap(), connect(gateway).await)).await;
    match send_over(stream.unwrap(), request("GET", "/", "")).await {
        Ok(response) => read(response).await == ok("a"),
        Err(_) => false,
    }
}

#[tokio::test]
async fn the_key_may_be_in_its_own_file_or_in_the_certificates() {
    let (server, mock) = (Identity::new(), Mock::named("a").await);
    for tls in
        [server.tls(), Tls { cert_file: server.file("both"), key_file: None, ..server.tls() }]
    {
        let gateway = start_with(secured(tls), &[&mock]).await;
        let _silent = connect(&gateway).await;
        assert!(is_served(&gateway, &server, None).await);
        assert!(send_over(connect(&gateway).await, request("GET", "/", "")).await.is_err());
    }
}

#[tokio::test]
async fn client_certificates_are_checked_as_asked() {
    let (server, friend, stranger) = (Identity::new(), Identity::new(), Identity::new());
    let mock = Mock::named("a").await;
    for (client_certs, expected) in [
        (ClientCerts::None, [true, true, true]),
        (ClientCerts::Optional, [true, true, false]),
        (ClientCerts::Required, [true, false, false]),
    ] {
        let tls = Tls { ca_file: Some(friend.file("cert")), client_certs, ..server.tls() };
        let gateway = start_with(secured(tls), &[&mock]).await;
        for (client, expected) in [Some(&friend), None, Some(&stranger)].into_iter().zip(expected) {
            assert_eq!(is_served(&gateway, &server, client).await, expected, "{client_certs:?}");
        }
    }
}

#[tokio::test]
async fn unusable_files_fail_at_bind() {
    let (server, other) = (Identity::new(), Identity::new());
    for (tls, expected) in [
        (Tls { cert_file: server.file("absent"), ..server.tls() }, "absent"),
        (Tls { cert_file: server.file("key"), ..server.tls() }, "not a certificate"),
        (Tls { key_file: None, ..server.tls() }, "--ssl-keyfile"),
        (Tls { key_file: Some(other.file("key")), ..server.tls() }, "own key"),
        (Tls { client_certs: ClientCerts::Required, ..server.tls() }, "--ssl-ca-certs"),
    ] {
        let error = Gateway::bind(secured(tls)).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn the_probe_takes_any_certificate_but_has_none_to_show() {
    let (server, mock) =
        (Identity::new(), crate::probe::serving("/v1/completions", crate::probe::TOKEN).await);
    let probe = async |tls| {
        let gateway = start_with(secured(tls), &[&mock]).await;
        soon(probe::first_token(
            &probe::Target { upstream: Upstream::Tls(address(&gateway)), key: None },
            1,
            drop,
        ))
        .await
    };
    assert_eq!(probe(server.tls()).await, Ok(()));
    let required = Tls {
        ca_file: Some(server.file("cert")),
        client_certs: ClientCerts::Required,
        ..server.tls()
    };
    assert!(matches!(probe(required).await, Err(probe::Error::Unverifiable(_))));
}
