//! The part of a chat request that makes the prompt.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::api::error::ApiError;
use crate::chat::{Conversation, Ending, Message};

#[derive(Deserialize)]
pub struct Messages {
    messages: Vec<WireMessage>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message object")]
struct WireMessage {
    role: String,
    content: Option<Content>,
    /// DeepSeek's way to ask that the message be continued.
    prefix: Option<bool>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of content parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
}

impl Messages {
    pub fn into_conversation(self) -> Result<Conversation, ApiError> {
        let last = self.messages.last().ok_or_else(|| ApiError::invalid("messages", "cannot be empty"))?;
        let asked_to_continue = self.continue_final_message.or(last.prefix);
        let ending = match (asked_to_continue, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                let rule = "cannot be set when the last message is continued";
                return Err(ApiError::invalid("add_generation_prompt", rule));
            }
            (Some(true), _) => Ending::Continue,
            (None, None) if last.role == "assistant" => Ending::Continue,
            (_, Some(false)) => Ending::Closed,
            _ => Ending::NewTurn,
        };
        let mut messages = self
            .messages
            .into_iter()
            .enumerate()
            .map(|(index, message)| message.normalize(index))
            .collect::<Result<Vec<_>, _>>()?;
        // TGI's rule: it continues unasked, and trims since a token carries the space before it.
        if let (Ending::Continue, None, Some(last)) = (ending, asked_to_continue, messages.last_mut()) {
            last.content.truncate(last.content.trim_end().len());
        }
        Ok(Conversation { messages, ending, variables: self.chat_template_kwargs.unwrap_or_default() })
    }
}

impl WireMessage {
    /// Reduces the spellings that clients use to the one that templates expect.
    fn normalize(self, index: usize) -> Result<Message, ApiError> {
        let invalid = |rule: &str| ApiError::invalid(&format!("messages[{index}].content"), rule);
        let part_text = |part: Part| match part.r#type.as_str() {
            "text" => part.text.ok_or_else(|| invalid("has a text part with no `text`")),
            other => Err(invalid(&format!("has a part of type `{other:.40}`: only text is supported"))),
        };
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts.into_iter().map(part_text).collect::<Result<_, _>>()?,
            None if self.role == "assistant" => String::new(),
            None => return Err(invalid("is required")),
        };
        let mut other = self.other;
        other.retain(|_, value| !value.is_null());
        // Clients have three names for it, and templates read one of the first two.
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some(reasoning) = names.iter().find_map(|&name| other.get(name)).cloned() {
            for &name in &names[..2] {
                other.entry(name).or_insert_with(|| reasoning.clone());
            }
        }
        let role = if self.role == "developer" { "system".to_owned() } else { self.role };
        Ok(Message { role, content, other })
    }
}
