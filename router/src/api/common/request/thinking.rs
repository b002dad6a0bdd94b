//! The request fields that turn reasoning on or off, as DeepSeek, Anthropic, OpenAI and OpenRouter name them.

use std::num::NonZeroU32;

use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::numbers::Limit;

/// DeepSeek's and Anthropic's switch for reasoning.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct Thinking {
    r#type: ThinkingMode,
    budget_tokens: Option<Budget>,
}

/// Reasoning is closed once it has this many tokens. -1 means no limit.
#[derive(Clone, Copy, ToSchema)]
#[schema(value_type = i64)]
pub struct Budget(pub Option<NonZeroU32>);

impl<'de> Deserialize<'de> for Budget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Limit::deserialize(deserializer)?.get() {
            Some(0) => Err(D::Error::invalid_value(Unexpected::Signed(0), &"a positive integer, or -1 for no limit")),
            // No answer is so long that it could reach a budget beyond 32 bits.
            count => Ok(Self(count.and_then(|count| NonZeroU32::new(count.try_into().ok()?)))),
        }
    }
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

impl Thinking {
    pub fn is_on(&self) -> bool {
        self.r#type != ThinkingMode::Disabled
    }

    pub fn budget(&self) -> Option<NonZeroU32> {
        self.budget_tokens?.0
    }
}

/// OpenRouter's switch for reasoning.
#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct ReasoningRequest {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// The same as `thinking.budget_tokens`.
    pub max_tokens: Option<Budget>,
}

/// `none` turns reasoning off, and the rest turn it on.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    // Codex has a level above `max`, which DeepSeek's library also takes as `max`.
    #[serde(alias = "ultra")]
    Max,
}

impl Effort {
    pub fn is_on(self) -> bool {
        self != Self::None
    }

    /// The template variable `reasoning_effort`, for chat templates that know more levels than on and off.
    pub fn variables(effort: Option<Self>) -> Map<String, Value> {
        Map::from_iter(effort.map(|effort| ("reasoning_effort".into(), json!(effort))))
    }
}
