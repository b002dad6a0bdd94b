//! A conversation once it is written, and what that says about the answer to come.

use super::conversation::{ToolChoice, Tools};
use super::parser::Parser;
use super::reasoning::{self, Reasoning};
use super::tools::{Signature, ToolSyntax};
use crate::grammar::{Format, Grammar, Lark};
use crate::text::Tokenizer;

/// Between reasoning and the answer. Bounded, as all white space in a grammar must be.
const GAP: &str = r"/\n{1,2}/?";

pub struct Prompt {
    pub text: String,
    pub(super) reasoning: Reasoning,
    /// Whether a grammar should leave room for reasoning that the prompt has not opened.
    pub(super) may_reason: bool,
    pub(super) syntax: &'static dyn ToolSyntax,
    pub(super) tools: Option<Tools>,
    pub(super) format: Option<Format>,
}

impl Prompt {
    pub fn parser(&self) -> Parser {
        let names = |tools: &Tools| tools.offered.iter().map(|tool| tool.name.clone()).collect();
        Parser::new(self.reasoning, self.tools.as_ref().map(|tools| (self.syntax, names(tools))))
    }

    /// The tokens that the parser must see even if they are special.
    pub fn markers(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let mut markup = [reasoning::OPEN, reasoning::CLOSE].concat();
        if self.tools.is_some() {
            markup += &self.syntax.write(&[("", r#"{"": ""}"#); 2]);
        }
        tokenizer.markers_in(&markup)
    }

    /// What the answer must match, if anything. Reasoning is always free.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Option<Grammar> {
        let mut lark = Lark::new(tokenizer);
        let (parameter, answer) = self.answer_rule(&mut lark)?;
        let answer = lark.rule(&answer);
        let start = match self.reasoning {
            Reasoning::Open => format!("{} {GAP} {answer}", lark.text_through(reasoning::CLOSE)),
            Reasoning::Possible if self.may_reason => {
                let (open, rest) = (lark.markup(reasoning::OPEN), lark.text_through(reasoning::CLOSE));
                format!("({open} {rest} {GAP})? {answer}")
            }
            Reasoning::Possible | Reasoning::Over => answer,
        };
        Some(Grammar { parameter, lark: lark.finish(&start) })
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
        let only_calls = format!("{} {calls}", lark.markup(opener));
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
