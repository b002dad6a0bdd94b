//! How a model wants a conversation written.

use super::conversation::{Conversation, Ending};
use super::prompt::Prompt;
use super::reasoning::{self, Reasoning};
use super::template::ChatTemplate;
use super::tools::ToolSyntax;
use crate::model_config::{ModelConfig, TemplateSource};
use crate::text::Tokenizer;

/// Put at the end of a message to find that place in the prompt. The space shows whether the
/// encoding trims messages.
const END_MARK: &str = "BENTHIC_END_OF_MESSAGE ";

/// A Jinja template, or code for a model that ships none.
pub trait Encoding: Send + Sync {
    /// Writes every message whole, and opens an answer if the ending is `NewTurn`.
    fn render(&self, conversation: &Conversation) -> Result<String, TemplateError>;

    fn tool_syntax(&self) -> &'static dyn ToolSyntax;

    /// Whether the model may open `<think>` of its own accord.
    fn may_reason(&self) -> bool;

    /// Whether `render` itself heeds a wish for no reasoning.
    fn has_reasoning_switch(&self) -> bool;
}

#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("this model has no chat template: use /v1/completions or /generate")]
    Missing,
    #[error("the last message cannot be continued, as the chat template leaves it out")]
    NotContinuable,
    #[error("`messages[{index}].role` is `{role:.40}`, which this model's chat template would leave out")]
    UnwrittenRole { index: usize, role: String },
    #[error(transparent)]
    Render(#[from] minijinja::Error),
}

pub struct Chat {
    usual: Option<Box<dyn Encoding>>,
    /// Takes the usual one's place when tools are offered.
    for_tools: Option<Box<dyn Encoding>>,
}

impl Chat {
    pub fn load(config: &ModelConfig, tokenizer: &Tokenizer) -> anyhow::Result<Self> {
        let compile = |source: &TemplateSource| -> anyhow::Result<Box<dyn Encoding>> {
            Ok(Box::new(ChatTemplate::compile(source, &config.special_tokens, tokenizer)?))
        };
        Ok(Self {
            usual: config.chat_template.as_ref().map(compile).transpose()?,
            for_tools: config.tool_template.as_ref().map(compile).transpose()?,
        })
    }

    pub fn has_template(&self) -> bool {
        self.usual.is_some()
    }

    pub fn prompt(&self, mut conversation: Conversation) -> Result<Prompt, TemplateError> {
        let for_tools = self.for_tools.as_ref().filter(|_| conversation.tools.is_some());
        let encoding = for_tools.or(self.usual.as_ref()).ok_or(TemplateError::Missing)?;
        let continued = conversation.messages.last_mut().filter(|_| conversation.ending == Ending::Continue);
        let written = continued.map(|last| {
            let written = last.content.clone();
            last.content.push_str(END_MARK);
            written
        });
        let mut text = encoding.render(&conversation)?;
        if written.is_some() {
            cut_at_end_mark(&mut text)?;
        }
        let mut reasoning = Reasoning::after(&text, written.as_deref().unwrap_or_default());
        if conversation.thinking == Some(false) && conversation.ending == Ending::NewTurn {
            // R1's templates have no switch. Some always open reasoning, and the rest leave it to the model.
            if reasoning == Reasoning::Possible && encoding.may_reason() && !encoding.has_reasoning_switch() {
                text.push_str(reasoning::OPEN);
                reasoning = Reasoning::Open;
            }
            if reasoning == Reasoning::Open {
                text.push_str(reasoning::SKIP);
                reasoning = Reasoning::Over;
            }
        }
        Ok(Prompt {
            text,
            reasoning,
            may_reason: encoding.may_reason() && conversation.thinking != Some(false),
            reasoning_budget: conversation.reasoning_budget,
            syntax: encoding.tool_syntax(),
            tools: conversation.tools,
            format: conversation.format,
        })
    }
}

fn cut_at_end_mark(text: &mut String) -> Result<(), TemplateError> {
    let mark = text.rfind(END_MARK.trim_end()).ok_or(TemplateError::NotContinuable)?;
    let (kept, cut) = text.split_at(mark);
    text.truncate(if cut.starts_with(END_MARK) { mark } else { kept.trim_end().len() });
    Ok(())
}
