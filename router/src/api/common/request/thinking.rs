//! The request fields that turn reasoning on or off, as DeepSeek, Anthropic, OpenAI and OpenRouter name them.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::numbers::Limit;
use crate::api::common::error::ApiError;

/// DeepSeek's and Anthropic's switch for reasoning.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct Thinking {
    r#type: ThinkingMode,
    /// Reasoning is closed once it has this many tokens.
    budget_tokens: Option<Limit>,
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

    pub fn budget(&self) -> Result<Option<NonZeroU32>, ApiError> {
        if self.is_on() && self.budget_tokens.and_then(Limit::get) == Some(0) {
            return Err(ApiError::invalid("thinking.budget_tokens", "cannot be 0 while reasoning is on"));
        }
        Ok(self.budget_tokens.and_then(Limit::as_budget))
    }
}

/// OpenRouter's switch for reasoning.
#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct ReasoningRequest {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// The same as `thinking_token_budget`.
    pub max_tokens: Option<Limit>,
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
