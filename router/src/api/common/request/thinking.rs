//! The request fields that turn reasoning on or off, as DeepSeek, Anthropic, OpenAI and OpenRouter name them.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

/// DeepSeek's and Anthropic's switch for reasoning.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct Thinking {
    r#type: ThinkingMode,
    /// Reasoning is closed once it has this many tokens.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub budget_tokens: Option<NonZeroU32>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ThinkingMode {
    Enabled,
    Adaptive,
    Disabled,
}

impl Thinking {
    pub fn is_on(&self) -> bool {
        self.r#type != ThinkingMode::Disabled
    }
}

/// OpenRouter's switch for reasoning.
#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct ReasoningRequest {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// The same as `thinking.budget_tokens`.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub max_tokens: Option<NonZeroU32>,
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
