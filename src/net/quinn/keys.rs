//! The keys that the processes of one address must have in common, made from their secret.
//!
//! With these, a process can reset the connections of one that was killed, and accept the retry tokens of one
//! that has exited. quinn has such keys for ring and for aws-lc, but only for whichever the user has chosen.

use std::net::SocketAddr;

use ::quinn::crypto::{AeadKey, CryptoError, HandshakeTokenKey, HmacKey};
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hmac::{self, HMAC_SHA256, HMAC_SHA384};

use crate::ipc::generations::Secret;

/// Makes the tokens of stateless resets.
pub(super) struct ResetKey(hmac::Key);

/// Makes a key for each token that validates an address.
pub(super) struct TokenKeys(hmac::Key);

struct TokenKey(LessSafeKey);

/// The same for every start with this `seed` at this address.
pub(super) fn secret_from(seed: &[u8], address: SocketAddr) -> Secret {
    let tag = hmac::sign(&hmac::Key::new(HMAC_SHA384, seed), format!("xskit {address}").as_bytes());
    let mut secret = Secret([0; Secret::LEN]);
    secret.0.copy_from_slice(tag.as_ref());
    secret
}

fn key_for(purpose: &str, secret: &Secret) -> hmac::Key {
    let tag = hmac::sign(&hmac::Key::new(HMAC_SHA256, &secret.0), purpose.as_bytes());
    hmac::Key::new(HMAC_SHA256, tag.as_ref())
}

impl ResetKey {
    pub(super) fn new(secret: &Secret) -> Self {
        Self(key_for("stateless reset", secret))
    }
}

impl HmacKey for ResetKey {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(hmac::sign(&self.0, data).as_ref());
    }

    fn signature_len(&self) -> usize {
        self.0.algorithm().digest_algorithm().output_len()
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        hmac::verify(&self.0, data, signature).map_err(|_| CryptoError)
    }
}

impl TokenKeys {
    pub(super) fn new(secret: &Secret) -> Self {
        Self(key_for("address validation", secret))
    }
}

impl HandshakeTokenKey for TokenKeys {
    fn aead_from_hkdf(&self, random_bytes: &[u8]) -> Box<dyn AeadKey> {
        let tag = hmac::sign(&self.0, random_bytes);
        let key = UnboundKey::new(&aead::CHACHA20_POLY1305, tag.as_ref());
        Box::new(TokenKey(LessSafeKey::new(key.expect("SHA-256 gives the length of the key"))))
    }
}

/// Each key seals one token, so one nonce will do.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; aead::NONCE_LEN])
}

impl AeadKey for TokenKey {
    fn seal(&self, token: &mut Vec<u8>, associated: &[u8]) -> Result<(), CryptoError> {
        let sealed = self.0.seal_in_place_append_tag(only_nonce(), Aad::from(associated), token);
        sealed.map_err(|_| CryptoError)
    }

    fn open<'a>(
        &self,
        token: &'a mut [u8],
        associated: &[u8],
    ) -> Result<&'a mut [u8], CryptoError> {
        self.0.open_in_place(only_nonce(), Aad::from(associated), token).map_err(|_| CryptoError)
    }
}
