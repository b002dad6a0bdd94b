//! Chat: renders a conversation as a prompt, and parses the model's text into reasoning, text and tool calls.
//!
//! Nothing here knows an API dialect. A model family brings a `ChatRenderer` and a `ToolSyntax`.

mod assistant_prefill;
mod call_cache;
mod control;
mod conversation;
mod deepseek;
mod normalize;
mod output_limit;
mod parser;
mod prompt;
mod reasoning;
mod renderer;
mod template;
mod tojson;
mod tools;

use std::sync::Arc;

use self::assistant_prefill::AssistantPrefill;
pub use self::call_cache::CallCache;
use self::control::{ControlTokens, RenderedPrompt};
pub use self::conversation::{Conversation, Message, PromptEnding, Tool, ToolCall, ToolChoice, Tools};
use self::deepseek::DeepSeekRenderer;
pub use self::normalize::append;
pub use self::parser::{OutputParser, Segment, SegmentKind};
use self::prompt::Prompt;
use self::reasoning::{ReasoningState, ReasoningTags};
use self::renderer::ChatRenderer;
pub use self::renderer::TemplateError;
use self::template::ChatTemplate;
use crate::model_config::{ModelConfig, TemplateSource};
use crate::text::Tokenizer;

/// How a control token is tokenised when a request's text spells it out.
#[derive(Clone, Copy, PartialEq)]
pub enum SpelledTokens {
    /// It stays text, so that no caller can forge a turn.
    Text,
    /// It becomes the token, as in transformers.
    Control,
}

/// A model's chat renderers, which turn conversations into prompts.
pub struct Chat {
    /// `None` if the model has neither a chat template nor a built-in renderer.
    default: Option<LoadedRenderer>,
    /// The renderer for requests with tools, if the model has a separate template for them.
    for_tools: Option<LoadedRenderer>,
    /// `None` if requests may spell out control tokens.
    control: Option<Arc<ControlTokens>>,
    pub call_cache: Arc<CallCache>,
}

struct LoadedRenderer {
    renderer: Box<dyn ChatRenderer>,
    /// The result of `ControlTokens::answer_markup` for this renderer.
    answer_markup: Vec<String>,
}

impl Chat {
    /// Compiles the model's chat templates. A model that ships none gets the built-in renderer of its type, if any.
    pub fn load(config: &ModelConfig, tokenizer: &Tokenizer, spelled: SpelledTokens) -> anyhow::Result<Self> {
        let compile = |source: &TemplateSource| -> anyhow::Result<Box<dyn ChatRenderer>> {
            Ok(Box::new(ChatTemplate::compile(source, &config.special_tokens, tokenizer)?))
        };
        let default = match &config.chat_template {
            Some(source) => Some(compile(source)?),
            None => DeepSeekRenderer::for_model(config).map(|renderer| Box::new(renderer) as Box<dyn ChatRenderer>),
        };
        let for_tools = config.tool_template.as_ref().map(compile).transpose()?;
        let renderers = default.iter().chain(&for_tools).map(Box::as_ref);
        let control = (spelled == SpelledTokens::Text).then(|| Arc::new(ControlTokens::find(tokenizer, renderers)));
        let with_markup = |renderer: Box<dyn ChatRenderer>| {
            let answer_markup = control.as_ref().map(|control| control.answer_markup(renderer.as_ref(), tokenizer));
            LoadedRenderer { renderer, answer_markup: answer_markup.unwrap_or_default() }
        };
        Ok(Self {
            default: default.map(with_markup),
            for_tools: for_tools.map(with_markup),
            control,
            call_cache: Arc::default(),
        })
    }

    /// False if the model has no renderer, so that chat requests are refused.
    pub fn has_renderer(&self) -> bool {
        self.default.is_some()
    }

    /// Renders a conversation as a prompt.
    pub fn prompt(&self, mut conversation: Conversation, tokenizer: &Tokenizer) -> Result<Prompt, TemplateError> {
        let for_tools = self.for_tools.as_ref().filter(|_| conversation.tools.is_some());
        let loaded = for_tools.or(self.default.as_ref()).ok_or(TemplateError::Missing)?;
        let renderer = loaded.renderer.as_ref();

        let is_reasoning_off = conversation.thinking == Some(false) && conversation.reasoning_switch() == Some(false);
        let starts_new_turn = conversation.ending == PromptEnding::NewTurn;
        let reasoning_budget = conversation.reasoning_budget;
        let tools = conversation.tools.clone();
        let structured_output = conversation.structured_output.clone();

        self.call_cache.recall(&mut conversation, &loaded.answer_markup);
        renderer.prepare(&mut conversation);
        let render = |conversation: &Conversation| {
            Ok(call_cache::write_back(renderer.render(conversation)?, conversation, renderer.tool_syntax()))
        };
        let prefill = AssistantPrefill::mark(&mut conversation, renderer);
        let RenderedPrompt { mut text, untrusted_offsets } = match &self.control {
            Some(control) => control.render(render, &loaded.answer_markup, conversation, tokenizer)?,
            None => RenderedPrompt::trusted(render(&conversation)?),
        };
        let mut reasoning = match prefill {
            Some(prefill) => prefill.cut(&mut text)?,
            None => ReasoningState::after(&text, ""),
        };
        if is_reasoning_off && starts_new_turn {
            reasoning = skip_reasoning(&mut text, reasoning, ReasoningTags::of(tokenizer), renderer);
        }
        Ok(Prompt {
            text,
            untrusted_offsets,
            control: self.control.clone(),
            reasoning,
            may_reason: renderer.may_reason() && !is_reasoning_off,
            reasoning_budget,
            syntax: renderer.tool_syntax(),
            tools,
            structured_output,
        })
    }
}

/// Ends the prompt with an empty reasoning block, if the model would otherwise reason. Returns the new state.
///
/// DeepSeek-R1's templates have no switch for reasoning: some always open it, and the rest leave it to the model.
fn skip_reasoning(
    prompt: &mut String,
    state: ReasoningState,
    tags: ReasoningTags,
    renderer: &dyn ChatRenderer,
) -> ReasoningState {
    match state {
        ReasoningState::Open => {}
        ReasoningState::Possible if renderer.may_reason() && !renderer.has_reasoning_switch() => {
            prompt.push_str(tags.open);
        }
        _ => return state,
    }
    prompt.extend(["\n", tags.close, "\n\n"]);
    ReasoningState::Closed
}
