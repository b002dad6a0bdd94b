//! The API keys, one of which a request must carry if there are any.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use sha2::{Digest, Sha256};

use crate::api::common::error::ApiError;
use crate::files::read_given;

/// Keys are compared by their hashes, so the time that it takes says nothing of a key.
pub type KeyHash = [u8; 32];

pub struct Keys(HashSet<KeyHash>);

impl Keys {
    /// A source that is given but holds no key is an error: whoever gave it did not want an open server.
    pub fn load(variable: Option<OsString>, file: Option<&Path>) -> Result<Self> {
        let mut keys = HashSet::new();
        if let Some(key) = variable {
            ensure!(!key.as_encoded_bytes().trim_ascii().is_empty(), "API_KEY is empty: give it a value, or unset it");
            keys.insert(hash(key.as_encoded_bytes()));
        }
        if let Some(file) = file {
            keys.extend(parse(&read_given("--api-key-file", file)?, file)?);
        }
        Ok(Self(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The key that the request carries, or `None` on a server that has no keys.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<Option<KeyHash>, ApiError> {
        let key = offered_keys(headers).map(hash).find(|offered| self.0.contains(offered));
        if key.is_none() && !self.is_empty() {
            return Err(ApiError::http(StatusCode::UNAUTHORIZED, "The API key is missing or wrong"));
        }
        Ok(key)
    }
}

impl fmt::Display for Keys {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0.len() {
            0 => formatter.write_str("Requests need no API key"),
            1 => formatter.write_str("Requests need the API key"),
            count => write!(formatter, "Requests need one of {count} API keys, each with a prefix cache of its own"),
        }
    }
}

fn parse(text: &str, file: &Path) -> Result<Vec<KeyHash>> {
    let (mut keys, file) = (Vec::new(), file.display());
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

/// A header cannot carry white space at its ends, and a key from a file often ends in a newline.
fn hash(key: &[u8]) -> KeyHash {
    Sha256::digest(key.trim_ascii()).into()
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer = authorization.and_then(|(scheme, key)| scheme.eq_ignore_ascii_case(b"bearer ").then_some(key));
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}
