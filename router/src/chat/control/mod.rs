//! Keeps a control token that a request spells out from becoming that token, so that nobody can forge a turn.
//!
//! A template may do anything to a message, so the caller's text cannot be found in the prompt by searching for it.
//! Instead the conversation is also rendered with a marker after each character with which a control token can open,
//! such as `<`. Where the markers come out, those characters came from the request, and open no token.
//!
//! A template may also write the brackets itself, as in `<{{ key }}>`. So a token's bare name is marked too, where it
//! begins a string of a schema or a call.

mod sentinel;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use self::sentinel::Sentinel;
use super::conversation::Conversation;
use super::reasoning;
use super::renderer::{ChatRenderer, TemplateError};
use super::tools::SYNTAXES;
use crate::text::{EncodeError, LocatedToken, Tokenizer};

pub struct ControlTokens {
    ids: HashSet<u32>,
    /// One from each token, near its start.
    start_chars: Vec<char>,
    /// Each token's `bare_name`.
    names: HashSet<String>,
}

/// A prompt, and the offsets just after the openers that came from the request, in order.
pub struct RenderedPrompt {
    pub text: String,
    pub untrusted_offsets: Vec<usize>,
}

impl ControlTokens {
    /// The special tokens, and the other added ones that have the form `<|...|>` or that chat is written with.
    /// Added tokens that are ordinary text, such as runs of spaces or HTML's tags, are not among them.
    pub fn find<'a>(tokenizer: &Tokenizer, renderers: impl Iterator<Item = &'a dyn ChatRenderer>) -> Self {
        let mut markup = String::from_iter(renderers.map(ChatRenderer::markup));
        markup.extend([reasoning::OPEN, reasoning::CLOSE]);
        markup.extend(SYNTAXES.map(|syntax| syntax.sample()));
        let is_control = |&(id, name): &(u32, &str)| {
            let is_tag = name.contains(char::is_alphanumeric) && start_char(name).is_some();
            let is_barred = name.starts_with("<|") || name.starts_with("<｜");
            tokenizer.vocabulary().is_special(id) || (is_tag && (is_barred || markup.contains(name)))
        };
        let tokens: Vec<_> = tokenizer.added_tokens().filter(is_control).collect();
        let start_chars: HashSet<_> = tokens.iter().filter_map(|(_, name)| start_char(name)).collect();
        let mut start_chars = Vec::from_iter(start_chars);
        start_chars.extend(tokenizer.chars_normalized_to(&start_chars));
        let names = tokens.iter().filter_map(|(_, name)| bare_name(name)).map(String::from).collect();
        Self { ids: tokens.iter().map(|&(id, _)| id).collect(), start_chars, names }
    }

    /// The text is the encoding's own for the conversation, unless what a message spells out has misled it.
    pub fn render(
        &self,
        renderer: &dyn ChatRenderer,
        conversation: &Conversation,
        tokenizer: &Tokenizer,
    ) -> Result<RenderedPrompt, TemplateError> {
        let plain = RenderedPrompt { text: renderer.render(conversation)?, untrusted_offsets: Vec::new() };
        let mut sentinel = Sentinel::new(&self.start_chars, &self.names, self.answer_markup(renderer, tokenizer));
        let Some(marked) = sentinel.mark(conversation) else {
            return Ok(plain);
        };
        let marked = sentinel.remove_from(&renderer.render(&marked)?);
        // The texts differ only if the template looks inside messages. That is its right, if no control token comes of it.
        let is_harmless =
            marked.text != plain.text && self.found_in(&plain, tokenizer) == self.found_in(&marked, tokenizer);
        Ok(if is_harmless { plain } else { marked })
    }

    /// What the model writes within its own turn, and so gets back in history and in instructions on how to answer.
    fn answer_markup(&self, renderer: &dyn ChatRenderer, tokenizer: &Tokenizer) -> Vec<String> {
        let calls = renderer.tool_syntax().sample();
        let in_calls = tokenizer.added_tokens().filter(|(id, name)| self.ids.contains(id) && calls.contains(name));
        in_calls.map(|(_, name)| name).chain([reasoning::OPEN, reasoning::CLOSE]).map(String::from).collect()
    }

    fn found_in(&self, prompt: &RenderedPrompt, tokenizer: &Tokenizer) -> Vec<u32> {
        let spans = tokenizer.find_added_tokens(&prompt.text).into_iter();
        spans
            .filter(|span| self.ids.contains(&span.0) && !self.is_spelled(span, &prompt.untrusted_offsets))
            .map(|(id, _)| id)
            .collect()
    }

    fn is_spelled(&self, (id, bytes): &LocatedToken, untrusted_offsets: &[usize]) -> bool {
        let next = untrusted_offsets.get(untrusted_offsets.partition_point(|&offset| offset <= bytes.start));
        self.ids.contains(id) && next.is_some_and(|&offset| offset <= bytes.end)
    }

    /// The prompt's tokens, or `None` if it spells out no control token and is tokenised as any text is.
    pub fn encode_with_offsets(
        &self,
        text: &str,
        untrusted_offsets: &[usize],
        tokenizer: &Tokenizer,
    ) -> Result<Option<Vec<LocatedToken>>, EncodeError> {
        if untrusted_offsets.is_empty() {
            return Ok(None);
        }
        let (spelled, kept): (Vec<_>, Vec<_>) =
            tokenizer.find_added_tokens(text).into_iter().partition(|span| self.is_spelled(span, untrusted_offsets));
        (!spelled.is_empty())
            .then(|| tokenizer.encode_keeping_added(text, &kept, |id| self.ids.contains(&id)))
            .transpose()
    }
}

/// A token's first punctuation. ASCII is preferred, since `▁` stands for a space in SentencePiece's tokens.
fn start_char(name: &str) -> Option<char> {
    let is_symbol = |letter: &char| !letter.is_alphanumeric() && !letter.is_whitespace();
    name.chars().find(char::is_ascii_punctuation).or_else(|| name.chars().find(is_symbol))
}

/// The first word between a token's brackets, such as `im_end`.
fn bare_name(text: &str) -> Option<&str> {
    text.split(['<', '>', '[', ']', '|', '｜', '/']).map(str::trim).find(|word| !word.is_empty())
}
