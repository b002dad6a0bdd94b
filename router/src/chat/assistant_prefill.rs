//! Assistant prefill (`continue_final_message`): a prompt that ends inside its last message, which the model continues.
//!
//! A renderer always closes every message. So a sentinel is appended to the last one, and the prompt is cut there.

use super::conversation::{Conversation, Message, PromptEnding};
use super::reasoning::ReasoningState;
use super::renderer::{ChatRenderer, TemplateError};

/// The trailing space shows whether the renderer trims messages.
const END_SENTINEL: &str = "BENTHIC_END_OF_MESSAGE ";

/// The part of a last message that the model is to continue.
pub enum AssistantPrefill {
    /// The message's content, which this holds a copy of.
    Content(String),
    /// The reasoning of an assistant's message that has nothing else yet.
    Reasoning,
}

impl AssistantPrefill {
    /// Appends the sentinel to the last message. Returns `None`, and changes nothing, unless it is to be continued.
    pub fn mark(conversation: &mut Conversation, renderer: &dyn ChatRenderer) -> Option<Self> {
        if conversation.ending != PromptEnding::Continue {
            return None;
        }
        let resumes_reasoning =
            is_unanswered(conversation.messages.last()?) && renderer.can_resume_reasoning(conversation);
        let last = conversation.messages.last_mut()?;
        if resumes_reasoning {
            last.reasoning.get_or_insert_default().push_str(END_SENTINEL);
            return Some(Self::Reasoning);
        }
        let content = last.content.clone();
        last.content.push_str(END_SENTINEL);
        Some(Self::Content(content))
    }

    /// Cuts the rendered prompt at the sentinel, and returns the state of reasoning at that point.
    pub fn cut(self, prompt: &mut String) -> Result<ReasoningState, TemplateError> {
        let sentinel_start = prompt.rfind(END_SENTINEL.trim_end()).ok_or(TemplateError::NotContinuable)?;
        let (kept, removed) = prompt.split_at(sentinel_start);
        // The sentinel hid the message's own trailing white space from a renderer that trims.
        let renderer_trims = !removed.starts_with(END_SENTINEL);
        prompt.truncate(if renderer_trims { kept.trim_end().len() } else { kept.len() });
        Ok(match self {
            Self::Content(content) => ReasoningState::after(prompt, &content),
            Self::Reasoning => ReasoningState::Open,
        })
    }
}

fn is_unanswered(message: &Message) -> bool {
    message.role == "assistant" && message.content.is_empty() && message.calls.is_empty()
}
