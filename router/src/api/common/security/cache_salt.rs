//! Who shares cached prefixes with whom. A hit shows in `cached_tokens` and in timing, so it can give a prompt away.

use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::api_keys::KeyHash;
use crate::api::common::error::ApiError;
use crate::api::common::request::body::Body;

#[derive(Deserialize, ToSchema)]
pub struct CacheSaltField {
    /// Requests share cached prefixes only if they have the same salt, or none, and the same API key.
    #[schema(min_length = 1)]
    pub cache_salt: Option<String>,
}

/// The hash of a request's key and salts.
#[derive(Clone, Copy)]
pub struct CacheScope(pub [u8; 32]);

impl CacheScope {
    pub fn for_key(key: Option<KeyHash>) -> Self {
        Self(key.unwrap_or_default())
    }

    /// Adds the body's salt, which TGI's routes also take among their `parameters`.
    pub fn with_salts_from(self, body: &Body) -> Result<Self, ApiError> {
        let CacheSaltField { cache_salt } = body.parse()?;
        let nested = body.get("parameters.cache_salt")?.map(|salt| salt.as_str().unwrap_or_default());
        self.with("cache_salt", cache_salt.as_deref())?.with("parameters.cache_salt", nested)
    }

    fn with(self, parameter: &str, salt: Option<&str>) -> Result<Self, ApiError> {
        match salt {
            None => Ok(self),
            // It most likely comes from an unset variable, and would be shared with all who made the same mistake.
            Some("") => Err(ApiError::invalid(parameter, "must be a string that is not empty")),
            Some(salt) => Ok(Self(Sha256::new().chain_update(self.0).chain_update(salt).finalize().into())),
        }
    }
}
