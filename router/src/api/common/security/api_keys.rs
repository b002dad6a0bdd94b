//! API key authentication. If the server has any keys, a request must carry one of them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use sha2::{Digest, Sha256};

use crate::api::common::error::ApiError;
use crate::files::read_flag_file;

/// The SHA-256 of an API key. Keys are compared by their hashes, so the time of a comparison reveals nothing about a
/// key.
pub type KeyHash = [u8; 32];

/// The API keys that the server accepts. With none, it accepts every request.
pub struct ApiKeys(HashSet<KeyHash>);

impl ApiKeys {
    /// Loads the keys from the value of `API_KEY` and from `--api-key-file`.
    ///
    /// A source that is given but holds no key is an error, because whoever gave it did not want an open server.
    pub fn load(variable: Option<OsString>, file: Option<&Path>) -> Result<Self> {
        let mut keys = HashSet::new();
        if let Some(key) = variable {
            ensure!(!key.as_encoded_bytes().trim_ascii().is_empty(), "API_KEY is empty: give it a value, or unset it");
            keys.insert(hash(key.as_encoded_bytes()));
        }
        if let Some(file) = file {
            keys.extend(parse_key_file(&read_flag_file("--api-key-file", file)?, file)?);
        }
        Ok(Self(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the valid key that the request carries, or `None` on a server that has no keys.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<Option<KeyHash>, ApiError> {
        let key = offered_keys(headers).map(hash).find(|offered| self.0.contains(offered));
        if key.is_none() && !self.is_empty() {
            return Err(ApiError::http(StatusCode::UNAUTHORIZED, "The API key is missing or wrong"));
        }
        Ok(key)
    }
}

impl fmt::Display for ApiKeys {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0.len() {
            0 => formatter.write_str("Requests need no API key"),
            1 => formatter.write_str("Requests need the API key"),
            count => write!(formatter, "Requests need one of {count} API keys, each with a prefix cache of its own"),
        }
    }
}

/// Reads one key from each line. Blank lines and `#` comments are skipped.
fn parse_key_file(text: &str, file: &Path) -> Result<Vec<KeyHash>> {
    let file = file.display();
    let mut keys = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(key) = words.next() else { continue };
        // The line is not quoted, since it is most likely a secret.
        ensure!(
            words.next().is_none() && key.bytes().all(|byte| byte.is_ascii_graphic()),
            "line {number} of --api-key-file {file} must be one key, in ASCII and with no spaces"
        );
        keys.push(hash(key.as_bytes()));
    }
    ensure!(!keys.is_empty(), "--api-key-file is {file}, which holds no key");
    Ok(keys)
}

/// Hashes a key without the white space at its ends, which a header cannot carry and a key from a file often has.
fn hash(key: &[u8]) -> KeyHash {
    Sha256::digest(key.trim_ascii()).into()
}

/// The keys in a request's `Authorization: Bearer` and `x-api-key` headers.
fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(bearer_token);
    let api_key = headers.get("x-api-key").map(HeaderValue::as_bytes);
    bearer.into_iter().chain(api_key)
}

fn bearer_token(authorization: &HeaderValue) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let (scheme, token) = authorization.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token)
}
