//! A service's secret, from which all of its keys are derived.

use crate::host::os;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

#[derive(Clone)]
pub struct Secret(String);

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

    /// Ray's authentication token.
    pub fn ray_token(&self) -> String {
        os::hex(&self.derive("ray"))
    }

    /// What an extra job is submitted with. Slurm may keep that in its accounts, so it is good only
    /// for saying that the job has started.
    pub fn ticket(&self) -> Self {
        Self(os::hex(&self.derive("ticket")))
    }

    /// Tells the service's folders from those of others.
    pub fn sign(&self) -> String {
        os::hex(&self.derive("sign")[..8])
    }

    /// A key for one purpose, which gives away neither the secret nor any other key.
    pub(super) fn derive(&self, purpose: &str) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes any key");
        mac.chain_update(purpose).finalize().into_bytes().into()
    }
}
