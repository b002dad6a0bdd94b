//! A conversation once it is written, and what that says about the answer to come.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::control::ControlTokens;
use super::conversation::{ToolChoice, Tools};
use super::parser::OutputParser;
use super::reasoning::{self, ReasoningState};
use super::tools::{ToolSignature, ToolSyntax};
use crate::generation::Error;
use crate::grammar::{Grammar, Lark, MAX_DEFINED_BYTES, StructuredOutput};
use crate::text::{EncodeError, LocatedToken, Tokenizer};

/// Between the parts of an answer. Bounded, as all white space in a grammar must be.
const GAP: &str = r"/\n{1,2}/?";

const BUDGET: &str = "thinking.budget_tokens";

pub struct Prompt {
    pub text: String,
    /// As in `RenderedPrompt`.
    pub(super) untrusted_offsets: Vec<usize>,
    pub(super) control: Option<Arc<ControlTokens>>,
    pub(super) reasoning: ReasoningState,
    /// Whether a grammar should leave room for reasoning that the prompt has not opened.
    pub(super) may_reason: bool,
    pub(super) reasoning_budget: Option<NonZeroU32>,
    pub(super) syntax: &'static dyn ToolSyntax,
    pub(super) tools: Option<Tools>,
    pub(super) format: Option<StructuredOutput>,
}

impl Prompt {
    pub fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, EncodeError> {
        match self.spans_if_spelled(tokenizer)? {
            Some(spans) => Ok(spans.into_iter().map(|(id, _)| id).collect()),
            None => tokenizer.encode(&self.text),
        }
    }

    pub fn encode_with_offsets(&self, tokenizer: &Tokenizer) -> Result<Vec<LocatedToken>, EncodeError> {
        self.spans_if_spelled(tokenizer)?.map_or_else(|| tokenizer.encode_with_offsets(&self.text, false), Ok)
    }

    fn spans_if_spelled(&self, tokenizer: &Tokenizer) -> Result<Option<Vec<LocatedToken>>, EncodeError> {
        self.control
            .as_ref()
            .map_or(Ok(None), |control| control.encode_with_offsets(&self.text, &self.untrusted_offsets, tokenizer))
    }

    pub fn parser(&self) -> OutputParser {
        let names = |tools: &Tools| tools.offered.iter().map(|tool| tool.name.clone()).collect();
        OutputParser::new(self.reasoning, self.tools.as_ref().map(|tools| (self.syntax, names(tools))))
    }

    /// The tokens that the parser must see even if they are special.
    pub fn markers(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let mut markup = [reasoning::OPEN, reasoning::CLOSE].concat();
        if self.tools.is_some() {
            markup += &self.syntax.sample();
        }
        tokenizer.markers_in(&markup)
    }

    /// What the answer must match, if anything. Reasoning is free, but for its length.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Result<Option<Grammar>, Error> {
        let mut lark = Lark::new(tokenizer);
        let is_open = self.reasoning == ReasoningState::Open;
        let reasons = is_open || (self.reasoning == ReasoningState::Possible && self.may_reason);
        let budget = self.reasoning_budget.filter(|_| reasons);
        let (parameter, alone, after_reasoning) = match self.answer_rule(&mut lark) {
            Some((parameter, answer)) => {
                let answer = lark.rule(&answer);
                (parameter, answer.clone(), format!("{GAP} {answer}"))
            }
            None if budget.is_some() => {
                (BUDGET, lark.tokens_not_starting_with(reasoning::OPEN), Lark::ANY_TOKENS.into())
            }
            None => return Ok(None),
        };
        if lark.is_too_repetitive() {
            let rule =
                format!("may have up to {MAX_DEFINED_BYTES} bytes of schemas, with each use of a `$ref` written out");
            return Err(Error::invalid(parameter, rule));
        }
        if !reasons {
            return Ok(Some(Grammar { parameter, lark: lark.finish(&alone) }));
        }
        let thoughts = match budget {
            Some(most) => lark.max_tokens_through(reasoning::CLOSE, most).ok_or_else(|| {
                Error::invalid(BUDGET, format!("is not supported: this model has no token for `{}`", reasoning::CLOSE))
            })?,
            None => lark.text_through(reasoning::CLOSE),
        };
        let start = format!("{thoughts} {after_reasoning}");
        let start = if is_open { start } else { format!("{} {start} | {alone}", lark.markup(reasoning::OPEN)) };
        Ok(Some(Grammar { parameter, lark: lark.finish(&start) }))
    }

    /// With the field that calls for it.
    fn answer_rule(&self, lark: &mut Lark) -> Option<(&'static str, String)> {
        let Some(tools) = &self.tools else {
            return self.format.as_ref().map(|format| (format.parameter, lark.constraint(&format.constraint)));
        };
        let is_forced = tools.choice != ToolChoice::Auto;
        let is_bound = !tools.parallel || tools.offered.iter().any(|tool| tool.is_strict());
        if !is_forced && !is_bound && self.format.is_none() {
            return None;
        }
        let (start_marker, calls) = (self.syntax.start_marker(), self.calls_rule(lark, tools));
        let gap = if self.syntax.follows_blank_line() { GAP } else { "" };
        let only_calls = format!("{gap} {} {calls}", lark.markup(start_marker));
        Some(match &self.format {
            _ if is_forced => ("tools", only_calls),
            Some(format) => (format.parameter, format!("{} | {only_calls}", lark.constraint(&format.constraint))),
            None if self.syntax.is_plain_json() => ("tools", format!(r"/[^{{](?s:.*)/ | {only_calls}")),
            None => {
                ("tools", format!("{} | {} {calls}", lark.text_without(start_marker), lark.text_through(start_marker)))
            }
        })
    }

    fn calls_rule(&self, lark: &mut Lark, tools: &Tools) -> String {
        let named = if let ToolChoice::Named(name) = &tools.choice { Some(name) } else { None };
        let callable = tools.offered.iter().filter(|tool| named.is_none_or(|name| *name == tool.name));
        let signatures: Vec<_> = callable.map(ToolSignature::new).collect();
        self.syntax.rule(lark, &signatures, tools.parallel && named.is_none())
    }
}
