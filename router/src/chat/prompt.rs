//! A conversation once it is written, and what that says about the answer to come.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::control::ControlTokens;
use super::conversation::{ToolChoice, Tools};
use super::parser::Parser;
use super::reasoning::{self, Reasoning};
use super::tools::{Signature, ToolSyntax};
use crate::generation::Error;
use crate::grammar::{Format, Grammar, Lark, MAX_DEFINED_BYTES};
use crate::text::{EncodeError, Span, Tokenizer};

/// Between the parts of an answer. Bounded, as all white space in a grammar must be.
const GAP: &str = r"/\n{1,2}/?";

const BUDGET: &str = "thinking.budget_tokens";

pub struct Prompt {
    pub text: String,
    /// As in `Rendered`.
    pub(super) quoted: Vec<usize>,
    pub(super) control: Option<Arc<ControlTokens>>,
    pub(super) reasoning: Reasoning,
    /// Whether a grammar should leave room for reasoning that the prompt has not opened.
    pub(super) may_reason: bool,
    pub(super) reasoning_budget: Option<NonZeroU32>,
    pub(super) syntax: &'static dyn ToolSyntax,
    pub(super) tools: Option<Tools>,
    pub(super) format: Option<Format>,
}

impl Prompt {
    pub fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, EncodeError> {
        match self.spans_if_spelled(tokenizer)? {
            Some(spans) => Ok(spans.into_iter().map(|(id, _)| id).collect()),
            None => tokenizer.encode(&self.text),
        }
    }

    pub fn spans(&self, tokenizer: &Tokenizer) -> Result<Vec<Span>, EncodeError> {
        self.spans_if_spelled(tokenizer)?.map_or_else(|| tokenizer.spans(&self.text, false), Ok)
    }

    fn spans_if_spelled(&self, tokenizer: &Tokenizer) -> Result<Option<Vec<Span>>, EncodeError> {
        self.control.as_ref().map_or(Ok(None), |control| control.spans(&self.text, &self.quoted, tokenizer))
    }

    pub fn parser(&self) -> Parser {
        let names = |tools: &Tools| tools.offered.iter().map(|tool| tool.name.clone()).collect();
        Parser::new(self.reasoning, self.tools.as_ref().map(|tools| (self.syntax, names(tools))))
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
        let is_open = self.reasoning == Reasoning::Open;
        let reasons = is_open || (self.reasoning == Reasoning::Possible && self.may_reason);
        let budget = self.reasoning_budget.filter(|_| reasons);
        let (parameter, alone, after_reasoning) = match self.answer_rule(&mut lark) {
            Some((parameter, answer)) => {
                let answer = lark.rule(&answer);
                (parameter, answer.clone(), format!("{GAP} {answer}"))
            }
            None if budget.is_some() => (BUDGET, lark.tokens_not_opened_by(reasoning::OPEN), Lark::ANY_TOKENS.into()),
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
            Some(most) => lark.few_tokens_through(reasoning::CLOSE, most).ok_or_else(|| {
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
            return self.format.as_ref().map(|format| (format.parameter, lark.pattern(&format.pattern)));
        };
        let is_forced = tools.choice != ToolChoice::Auto;
        let is_bound = !tools.parallel || tools.offered.iter().any(|tool| tool.is_strict());
        if !is_forced && !is_bound && self.format.is_none() {
            return None;
        }
        let (opener, calls) = (self.syntax.opener(), self.calls_rule(lark, tools));
        let gap = if self.syntax.starts_a_paragraph() { GAP } else { "" };
        let only_calls = format!("{gap} {} {calls}", lark.markup(opener));
        Some(match &self.format {
            _ if is_forced => ("tools", only_calls),
            Some(format) => (format.parameter, format!("{} | {only_calls}", lark.pattern(&format.pattern))),
            None if self.syntax.is_bare() => ("tools", format!(r"/[^{{](?s:.*)/ | {only_calls}")),
            None => ("tools", format!("{} | {} {calls}", lark.text_without(opener), lark.text_through(opener))),
        })
    }

    fn calls_rule(&self, lark: &mut Lark, tools: &Tools) -> String {
        let named = if let ToolChoice::Named(name) = &tools.choice { Some(name) } else { None };
        let callable = tools.offered.iter().filter(|tool| named.is_none_or(|name| *name == tool.name));
        let signatures: Vec<_> = callable.map(Signature::of).collect();
        self.syntax.rule(lark, &signatures, tools.parallel && named.is_none())
    }
}
