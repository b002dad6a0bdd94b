//! Cache salts, which decide the requests that share the prefix cache.
//!
//! A cache hit shows in `cached_tokens` and in timing, so a shared cache can reveal one caller's prompt to another.

use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::api_keys::KeyHash;
use crate::api::common::error::ApiError;
use crate::api::common::request::body::Body;

// The `cache_salt` field, which every route that generates accepts.
#[derive(Deserialize, ToSchema)]
pub struct CacheSaltField {
    /// Requests share cached prefixes only if they have the same salt, or none, and the same API key.
    #[schema(min_length = 1)]
    pub cache_salt: Option<String>,
}

/// The hash of a request's API key and salts. Requests share cached prefixes only within one scope.
#[derive(Clone, Copy)]
pub struct CacheScope(pub [u8; 32]);

impl CacheScope {
    pub fn for_key(key: Option<KeyHash>) -> Self {
        Self(key.unwrap_or_default())
    }

    /// Mixes in the body's `cache_salt`, and `parameters.cache_salt`, where TGI's routes also accept one.
    pub fn with_salts_from(self, body: &Body) -> Result<Self, ApiError> {
        let CacheSaltField { cache_salt } = body.parse()?;
        let nested = body.get("parameters.cache_salt")?.map(|salt| salt.as_str().unwrap_or_default());
        self.with_salt("cache_salt", cache_salt.as_deref())?.with_salt("parameters.cache_salt", nested)
    }

    fn with_salt(self, parameter: &str, salt: Option<&str>) -> Result<Self, ApiError> {
        match salt {
            None => Ok(self),
            // An empty salt most likely comes from an unset variable, and would be shared with everyone who made the
            // same mistake.
            Some("") => Err(ApiError::invalid(parameter, "must be a string that is not empty")),
            Some(salt) => Ok(Self(Sha256::new().chain_update(self.0).chain_update(salt).finalize().into())),
        }
    }
}
