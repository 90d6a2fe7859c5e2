//! A batch's files at a URL: the input by GET, the output by PUT.

use anyhow::{Result, anyhow};
use std::fs::File;
use std::io::Seek;
use std::time::Duration;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Error};

/// Before each further try. vLLM tries an upload five times too.
const PAUSES: [u64; 4] = [0, 1, 4, 15];
const CONNECT_TIME: Duration = Duration::from_secs(30);
/// vLLM's own, for an upload.
const ANSWER_TIME: Duration = Duration::from_secs(1000);

pub fn is_url(word: &str) -> bool {
    word.split_once("://").is_some_and(|(it, _)| ["http", "https"].contains(&&*it.to_lowercase()))
}

/// Without what may be a password or a signature.
pub fn shown(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    format!("{scheme}://{}{path}", authority.rsplit('@').next().unwrap_or_default())
}

/// Some releases of vLLM heed the job's proxy and some do not, so the tries take turns.
fn retrying(mut attempt: impl FnMut(&Agent) -> Result<(), Error>) -> Result<(), Error> {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|root| ureq::tls::Certificate::from_der(root).to_owned());
    // As in `channel::tls`.
    #[allow(deprecated)]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder().root_certs(RootCerts::from(roots));
    let tls = tls.unversioned_rustls_crypto_provider(provider.into()).build();
    let mut pauses = PAUSES.into_iter();
    loop {
        let proxy = ureq::Proxy::try_from_env().filter(|_| pauses.len().is_multiple_of(2));
        let config = Agent::config_builder().proxy(proxy).tls_config(tls.clone());
        let config =
            config.timeout_connect(Some(CONNECT_TIME)).timeout_recv_response(Some(ANSWER_TIME));
        match (attempt(&config.build().into()), pauses.next()) {
            // Both ways have been refused.
            (refusal @ Err(Error::StatusCode(400..=407)), Some(1..)) => return refusal,
            (Err(_), Some(seconds)) => std::thread::sleep(Duration::from_secs(seconds)),
            (outcome, _) => return outcome,
        }
    }
}

fn explain(error: Error, url: &str) -> anyhow::Error {
    anyhow!("{}", error.to_string().replace(url, &shown(url)))
}

pub fn download(url: &str, mut file: &File) -> Result<()> {
    let get = |agent: &Agent| {
        file.set_len(0).and_then(|()| file.rewind())?;
        std::io::copy(&mut agent.get(url).call()?.into_body().into_reader(), &mut file)?;
        Ok(())
    };
    retrying(get).map_err(|error| explain(error, url))
}

pub fn upload(url: &str, mut file: &File) -> Result<()> {
    let put = |agent: &Agent| {
        file.rewind()?;
        // As vLLM, whose type a signed URL may have been made for.
        let answer = agent.put(url).content_type("application/octet-stream").send(file)?;
        answer
            .status()
            .is_success()
            .then_some(())
            .ok_or(Error::StatusCode(answer.status().as_u16()))
    };
    retrying(put).map_err(|error| explain(error, url))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_url_is_shown_without_its_secrets() {
        assert_eq!(super::shown("https://me:pw@host:1/a@b?sig=s#x"), "https://host:1/a@b");
    }
}
