//! A count for which -1 means no limit, as it does in vLLM and llama.cpp.

use std::num::NonZeroU32;

use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer};
use utoipa::ToSchema;

/// A count, or -1 for no limit.
#[derive(Clone, Copy, ToSchema)]
#[schema(value_type = i64)]
pub struct Limit(Option<usize>);

impl Limit {
    /// The count, or `None` for no limit.
    pub fn get(self) -> Option<usize> {
        self.0
    }

    /// The limit as a reasoning budget. No answer is so long that it could reach one beyond 32 bits.
    pub fn as_budget(self) -> Option<NonZeroU32> {
        NonZeroU32::new(self.0?.try_into().ok()?)
    }

    /// The limit as the `top_k` of `SamplingDefaults`, in which 0 is off and overrides the model's default.
    pub fn as_top_k(self) -> i64 {
        self.0.and_then(|count| count.try_into().ok()).unwrap_or(0)
    }
}

impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match i128::deserialize(deserializer)? {
            -1 => Ok(Self(None)),
            count @ ..0 => Err(Error::invalid_value(Unexpected::Signed(count as i64), &"a count, or -1 for no limit")),
            count => Ok(Self(Some(count as usize))),
        }
    }
}
