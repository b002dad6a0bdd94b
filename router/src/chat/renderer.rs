//! How a model wants a conversation written.

use std::sync::Arc;

use super::control::{ControlTokens, RenderedPrompt};
use super::conversation::{Conversation, Message, PromptEnding};
use super::deepseek::DeepSeekRenderer;
use super::output_limit::MAX_GROWTH;
use super::prompt::Prompt;
use super::reasoning::{self, ReasoningState};
use super::template::ChatTemplate;
use super::tools::ToolSyntax;
use crate::model_config::{ModelConfig, TemplateSource};
use crate::text::Tokenizer;

/// Put at the end of a message to find that place in the prompt. The space shows whether the
/// encoding trims messages.
const END_SENTINEL: &str = "BENTHIC_END_OF_MESSAGE ";

/// A Jinja template, or code for a model that ships none.
pub trait ChatRenderer: Send + Sync {
    /// Writes every message whole, and opens an answer if the ending is `NewTurn`.
    fn render(&self, conversation: &Conversation) -> Result<String, TemplateError>;

    /// Text in which every token that it writes by itself occurs.
    fn markup(&self) -> String;

    fn tool_syntax(&self) -> &'static dyn ToolSyntax;

    /// Whether the model may open `<think>` of its own accord.
    fn may_reason(&self) -> bool;

    /// Whether `render` itself heeds a wish for no reasoning.
    fn has_reasoning_switch(&self) -> bool;

    /// Whether a continued answer that has nothing but reasoning goes on inside it.
    fn can_resume_reasoning(&self, _conversation: &Conversation) -> bool {
        false
    }
}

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

/// What becomes of a control token that a request spells out.
#[derive(Clone, Copy, PartialEq)]
pub enum SpelledTokens {
    /// It stays text, so that no caller can forge a turn.
    Text,
    /// It is read as the token, as transformers does.
    Control,
}

pub struct Chat {
    usual: Option<Box<dyn ChatRenderer>>,
    /// Takes the usual one's place when tools are offered.
    for_tools: Option<Box<dyn ChatRenderer>>,
    /// Unset if a request may spell them out.
    control: Option<Arc<ControlTokens>>,
}

impl Chat {
    pub fn load(config: &ModelConfig, tokenizer: &Tokenizer, spelled: SpelledTokens) -> anyhow::Result<Self> {
        let compile = |source: &TemplateSource| -> anyhow::Result<Box<dyn ChatRenderer>> {
            Ok(Box::new(ChatTemplate::compile(source, &config.special_tokens, tokenizer)?))
        };
        let built_in = || Some(Box::new(DeepSeekRenderer::of(config)?) as Box<dyn ChatRenderer>);
        let usual = config.chat_template.as_ref().map(compile).transpose()?.or_else(built_in);
        let for_tools = config.tool_template.as_ref().map(compile).transpose()?;
        let renderers = usual.iter().chain(&for_tools).map(Box::as_ref);
        let control = (spelled == SpelledTokens::Text).then(|| ControlTokens::find(tokenizer, renderers).into());
        Ok(Self { usual, for_tools, control })
    }

    pub fn has_encoding(&self) -> bool {
        self.usual.is_some()
    }

    pub fn prompt(&self, mut conversation: Conversation, tokenizer: &Tokenizer) -> Result<Prompt, TemplateError> {
        let for_tools = self.for_tools.as_ref().filter(|_| conversation.tools.is_some());
        let renderer = for_tools.or(self.usual.as_ref()).ok_or(TemplateError::Missing)?;
        let is_continued = conversation.ending == PromptEnding::Continue;
        let is_unanswered =
            |last: &Message| last.role == "assistant" && last.content.is_empty() && last.calls.is_empty();
        let resumes_reasoning = is_continued
            && conversation.messages.last().is_some_and(is_unanswered)
            && renderer.can_resume_reasoning(&conversation);
        let written = conversation.messages.last_mut().filter(|_| is_continued).map(|last| {
            let written = last.content.clone();
            let open = if resumes_reasoning { last.reasoning.get_or_insert_default() } else { &mut last.content };
            open.push_str(END_SENTINEL);
            written
        });
        let RenderedPrompt { mut text, untrusted_offsets } = match &self.control {
            Some(control) => control.render(renderer.as_ref(), &conversation, tokenizer)?,
            None => RenderedPrompt { text: renderer.render(&conversation)?, untrusted_offsets: Vec::new() },
        };
        if is_continued {
            cut_at_end_mark(&mut text)?;
        }
        let mut reasoning = if resumes_reasoning {
            ReasoningState::Open
        } else {
            ReasoningState::after(&text, &written.unwrap_or_default())
        };
        let is_off = conversation.thinking == Some(false) && conversation.reasoning_switch() == Some(false);
        if is_off && conversation.ending == PromptEnding::NewTurn {
            // R1's templates have no switch. Some always open reasoning, and the rest leave it to the model.
            if reasoning == ReasoningState::Possible && renderer.may_reason() && !renderer.has_reasoning_switch() {
                text.push_str(reasoning::OPEN);
                reasoning = ReasoningState::Open;
            }
            if reasoning == ReasoningState::Open {
                text.push_str(reasoning::SKIP);
                reasoning = ReasoningState::Closed;
            }
        }
        Ok(Prompt {
            text,
            untrusted_offsets,
            control: self.control.clone(),
            reasoning,
            may_reason: renderer.may_reason() && !is_off,
            reasoning_budget: conversation.reasoning_budget,
            syntax: renderer.tool_syntax(),
            tools: conversation.tools,
            format: conversation.format,
        })
    }
}

fn cut_at_end_mark(text: &mut String) -> Result<(), TemplateError> {
    let mark = text.rfind(END_SENTINEL.trim_end()).ok_or(TemplateError::NotContinuable)?;
    let (kept, cut) = text.split_at(mark);
    text.truncate(if cut.starts_with(END_SENTINEL) { mark } else { kept.trim_end().len() });
    Ok(())
}
