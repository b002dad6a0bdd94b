//! `Prompt`, a rendered conversation, which gives the token ids and the parser and grammar for its answer.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::control::ControlTokens;
use super::conversation::{ToolChoice, Tools};
use super::parser::{CallableTools, OutputParser};
use super::reasoning::{ReasoningState, ReasoningTags};
use super::tools::{ToolSignature, ToolSyntax};
use crate::generation::Error;
use crate::grammar::{Grammar, Lark, StartRule, StructuredOutput};
use crate::text::{EncodeError, LocatedToken, Tokenizer};

/// The optional newlines between the parts of an answer. All white space in a grammar must be bounded, or the model
/// could write it for ever.
const GAP: &str = r"/\n{1,2}/?";

/// The request field that errors about the reasoning budget name.
const BUDGET_PARAMETER: &str = "thinking.budget_tokens";

/// A Lark expression for the answer that follows any reasoning.
struct AnswerRule {
    /// The request field that made the rule necessary.
    parameter: &'static str,
    expression: String,
}

/// A rendered prompt, with what is needed to constrain and to parse its answer.
pub struct Prompt {
    pub text: String,
    /// See `RenderedPrompt::untrusted_offsets`.
    pub(super) untrusted_offsets: Vec<usize>,
    pub(super) control: Option<Arc<ControlTokens>>,
    pub(super) reasoning: ReasoningState,
    /// Whether a grammar should leave room for reasoning that the prompt has not opened.
    pub(super) may_reason: bool,
    pub(super) reasoning_budget: Option<NonZeroU32>,
    pub(super) syntax: &'static dyn ToolSyntax,
    pub(super) tools: Option<Tools>,
    pub(super) structured_output: Option<StructuredOutput>,
}

impl Prompt {
    /// Tokenises the prompt. Control tokens that the request spelled out stay ordinary text.
    pub fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, EncodeError> {
        match self.encode_if_spelled(tokenizer)? {
            Some(tokens) => Ok(tokens.into_iter().map(|token| token.id).collect()),
            None => tokenizer.encode(&self.text),
        }
    }

    /// Returns the tokens of `ids`, each with its place in the text.
    pub fn encode_with_offsets(&self, tokenizer: &Tokenizer) -> Result<Vec<LocatedToken>, EncodeError> {
        match self.encode_if_spelled(tokenizer)? {
            Some(tokens) => Ok(tokens),
            None => tokenizer.encode_with_offsets(&self.text),
        }
    }

    fn encode_if_spelled(&self, tokenizer: &Tokenizer) -> Result<Option<Vec<LocatedToken>>, EncodeError> {
        match &self.control {
            Some(control) => control.encode_if_spelled(&self.text, &self.untrusted_offsets, tokenizer),
            None => Ok(None),
        }
    }

    /// Creates the parser for an answer to this prompt.
    pub fn parser(&self) -> OutputParser {
        let tools = self
            .tools
            .as_ref()
            .map(|tools| CallableTools { syntax: self.syntax, offered: tools.offered.as_slice().into() });
        OutputParser::new(self.reasoning, tools)
    }

    /// The ids of the marker tokens that the parser must see, and that must be detokenised even if they are special.
    pub fn markers(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let tags = ReasoningTags::of(tokenizer);
        let mut markup = [tags.open, tags.close].concat();
        if self.tools.is_some() {
            markup += &self.syntax.sample();
        }
        tokenizer.markers_in(&markup)
    }

    /// The grammar that the model's output must match, or `None` if it is unconstrained. Reasoning is constrained only
    /// in its length.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Result<Option<Grammar>, Error> {
        Grammar::build(tokenizer, |lark| self.start_rule(lark, ReasoningTags::of(tokenizer)))
    }

    fn start_rule(&self, lark: &mut Lark, tags: ReasoningTags) -> Result<Option<StartRule>, Error> {
        let is_reasoning_open = self.reasoning == ReasoningState::Open;
        let allows_reasoning = is_reasoning_open || (self.reasoning == ReasoningState::Possible && self.may_reason);
        let budget = self.reasoning_budget.filter(|_| allows_reasoning);
        let (parameter, without_reasoning, after_reasoning) = match self.answer_rule(lark) {
            Some(AnswerRule { parameter, expression }) => {
                let answer = lark.rule(&expression);
                (parameter, answer.clone(), format!("{GAP} {answer}"))
            }
            // Only the budget needs a grammar, so the answer itself is free.
            None if budget.is_some() => {
                (BUDGET_PARAMETER, lark.tokens_not_starting_with(tags.open), Lark::ANY_TOKENS.into())
            }
            None => return Ok(None),
        };
        let start = if !allows_reasoning {
            without_reasoning
        } else {
            let answer_first = budget.map(|_| Lark::compiled_first(&after_reasoning)).unwrap_or_default();
            let with_reasoning = format!("{answer_first} {} {after_reasoning}", reasoning_rule(lark, tags, budget)?);
            if is_reasoning_open {
                with_reasoning
            } else {
                format!("{} {with_reasoning} | {without_reasoning}", lark.markup(tags.open))
            }
        };
        Ok(Some(StartRule { parameter, expression: start }))
    }

    /// The rule for the answer's text and tool calls, or `None` if the request constrains neither.
    fn answer_rule(&self, lark: &mut Lark) -> Option<AnswerRule> {
        let Some(tools) = &self.tools else {
            let output = self.structured_output.as_ref()?;
            return Some(AnswerRule { parameter: output.parameter, expression: lark.structured_output(output) });
        };
        let must_call = tools.choice != ToolChoice::Auto;
        let constrains_calls = !tools.parallel || tools.offered.iter().any(|tool| tool.is_strict());
        if !must_call && !constrains_calls && self.structured_output.is_none() {
            return None;
        }
        let named = if let ToolChoice::Named(name) = &tools.choice { Some(name) } else { None };
        let callable = tools.offered.iter().filter(|tool| named.is_none_or(|name| *name == tool.name));
        let signatures: Vec<_> = callable.map(ToolSignature::new).collect();
        let allows_parallel = tools.parallel && named.is_none();
        let only_calls = |lark: &mut Lark| {
            let gap = if self.syntax.follows_blank_line() { GAP } else { "" };
            let calls = self.syntax.rule(lark, &signatures, allows_parallel);
            format!("{gap} {} {calls}", lark.markup(self.syntax.start_marker()))
        };
        let (parameter, expression) = match &self.structured_output {
            _ if must_call => ("tools", only_calls(lark)),
            Some(output) => (output.parameter, format!("{} | {}", lark.structured_output(output), only_calls(lark))),
            None => ("tools", self.syntax.text_or_calls_rule(lark, &signatures, allows_parallel)),
        };
        Some(AnswerRule { parameter, expression })
    }
}

/// The expression for reasoning and its closing tag, which is forced once `budget` tokens have been generated.
fn reasoning_rule(lark: &mut Lark, tags: ReasoningTags, budget: Option<NonZeroU32>) -> Result<String, Error> {
    let Some(max_tokens) = budget else {
        return Ok(lark.text_through(tags.close));
    };
    lark.max_tokens_through(tags.close, max_tokens).ok_or_else(|| {
        let rule = format!("is not supported: this model has no token for `{}`", tags.close);
        Error::invalid(BUDGET_PARAMETER, rule)
    })
}
