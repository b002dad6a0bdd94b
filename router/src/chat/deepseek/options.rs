//! A request's settings for reasoning, from its own fields or from the arguments of DeepSeek's encoders in
//! `chat_template_kwargs`.

use serde_json::Value;

use super::prompt_text::{BEYOND_MAXIMUM_EFFORT, MAXIMUM_EFFORT};
use super::version::Version;
use crate::chat::conversation::{Conversation, THINKING_SWITCHES};
use crate::chat::renderer::TemplateError;

/// How a DeepSeek prompt treats reasoning.
pub struct ReasoningOptions {
    /// Whether the model reasons before it answers.
    pub is_thinking: bool,
    /// Whether the model sees the reasoning of earlier turns.
    pub keeps_reasoning: bool,
    pub effort: Effort,
}

/// The levels of `reasoning_effort` that some V4 model tells apart.
#[derive(Clone, Copy)]
pub enum Effort {
    Low,
    High,
    ExtraHigh,
    Max,
}

impl Effort {
    /// The paragraph that opens V4's prompt when it reasons at this level.
    pub fn instruction(self, has_three_efforts: bool) -> &'static str {
        match (self, has_three_efforts) {
            (Self::Low, _) | (Self::High, false) => "",
            (Self::Max, true) => BEYOND_MAXIMUM_EFFORT,
            _ => MAXIMUM_EFFORT,
        }
    }
}

impl ReasoningOptions {
    pub fn resolve(conversation: &Conversation, version: Version) -> Result<Self, TemplateError> {
        let variable = |name: &str| conversation.variables.get(name).filter(|value| !value.is_null());
        let invalid = |name, rule| TemplateError::InvalidVariable { name, rule };
        for name in THINKING_SWITCHES.into_iter().chain(["drop_thinking"]) {
            if variable(name).is_some_and(|value| !value.is_boolean()) {
                return Err(invalid(name, "must be true or false"));
            }
        }
        let is_v4 = version == Version::V4;
        let effort = match variable("reasoning_effort").map(Value::as_str) {
            None | Some(Some("none" | "minimal" | "low")) => Effort::Low,
            Some(Some("medium" | "high")) => Effort::High,
            Some(Some("xhigh")) => Effort::ExtraHigh,
            Some(Some("max")) => Effort::Max,
            Some(_) => return Err(invalid("reasoning_effort", "must be a level from `none` to `max`")),
        };
        let is_thinking = match variable("thinking_mode").map(Value::as_str) {
            None => conversation.reasoning_switch().unwrap_or(false),
            Some(Some("thinking")) => true,
            Some(Some("chat")) => false,
            Some(_) => return Err(invalid("thinking_mode", "must be `thinking` or `chat`")),
        };
        let asks_to_keep = variable("drop_thinking").is_some_and(|drops| drops == false);
        if asks_to_keep && !is_v4 {
            return Err(invalid("drop_thinking", "cannot be false: DeepSeek-V3.2 never sees earlier turns' reasoning"));
        }
        Ok(Self { is_thinking, keeps_reasoning: asks_to_keep || (is_v4 && conversation.tools.is_some()), effort })
    }
}
