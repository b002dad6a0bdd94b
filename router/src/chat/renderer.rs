//! `ChatRenderer`, the interface that turns a conversation into the text of a prompt, and its errors.

use super::conversation::Conversation;
use super::output_limit::MAX_GROWTH;
use super::tools::ToolSyntax;

/// A model's prompt format: its Jinja chat template, or built-in code for a model that ships none.
pub trait ChatRenderer: Send + Sync {
    /// Converts values that the format cannot take as they are. Calls' arguments are then spelled as in the prompt, so
    /// that the cache of calls can find them there.
    fn prepare(&self, _conversation: &mut Conversation) {}

    /// Renders every message whole, and opens the assistant's turn if the ending is `NewTurn`.
    fn render(&self, conversation: &Conversation) -> Result<String, TemplateError>;

    /// Returns text that contains every token the renderer itself can write. Control tokens are recognised from it.
    fn markup(&self) -> String;

    /// The syntax in which the model writes tool calls.
    fn tool_syntax(&self) -> &'static dyn ToolSyntax;

    /// True if the model may open `<think>` when the prompt has not.
    fn may_reason(&self) -> bool;

    /// True if `render` itself turns reasoning off when the conversation asks for that.
    fn has_reasoning_switch(&self) -> bool;

    /// True if a continued message that has only reasoning is continued inside that reasoning.
    fn can_resume_reasoning(&self, _conversation: &Conversation) -> bool {
        false
    }
}

/// Why a conversation could not be rendered.
#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("this model has no chat template: use /v1/completions or /generate")]
    Missing,
    #[error("the last message cannot be continued, as the chat template leaves it out")]
    NotContinuable,
    #[error("`messages[{index}].role` is `{role:.40}`, which this model's chat template would leave out")]
    UnsupportedRole { index: usize, role: String },
    #[error("`messages[{index}].{field}` is not supported")]
    UnsupportedField { index: usize, field: &'static str },
    #[error("`chat_template_kwargs.{name}` {rule}")]
    InvalidVariable { name: &'static str, rule: &'static str },
    #[error("the chat template makes a prompt over {MAX_GROWTH} times as long as the request")]
    PromptTooLarge,
    #[error(transparent)]
    Render(#[from] minijinja::Error),
}
