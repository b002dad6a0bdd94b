//! Protection against control-token injection: a control token that a request spells out is tokenised as ordinary text,
//! so that no caller can forge a turn.
//!
//! A template may do anything to a message, so the caller's text cannot be found by searching the prompt for it.
//! Instead the conversation is rendered a second time, with a sentinel after each character that can start a control
//! token, such as `<`. Wherever a sentinel appears in the result, the character before it came from the request, and
//! may not be part of a control token.
//!
//! A template may also write the brackets itself, as in `<{{ key }}>`. So a token's bare name also gets a sentinel,
//! where it begins a string of a schema or of a tool call.

mod sentinel;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

pub use self::sentinel::RenderedPrompt;
use self::sentinel::{Sentinel, bare_name};
use super::conversation::Conversation;
use super::reasoning::ReasoningTags;
use super::renderer::{ChatRenderer, TemplateError};
use super::tools::SYNTAXES;
use crate::text::{EncodeError, LocatedToken, Tokenizer};

/// A model's control tokens: those that delimit turns, reasoning and tool calls.
pub struct ControlTokens {
    ids: HashSet<u32>,
    /// The `start_char` of every token, and the characters that the tokenizer normalises to one of those.
    start_chars: Vec<char>,
    /// The `bare_name` of every token.
    names: HashSet<String>,
}

impl ControlTokens {
    /// Finds the control tokens: the special tokens, and the other added tokens that have the form `<|...|>` or that
    /// chat markup uses. Added tokens that are ordinary text, such as runs of spaces or HTML tags, are left out.
    pub fn find<'a>(tokenizer: &Tokenizer, renderers: impl Iterator<Item = &'a dyn ChatRenderer>) -> Self {
        let mut markup = String::from_iter(renderers.map(ChatRenderer::markup));
        markup.extend(ReasoningTags::of(tokenizer).pair());
        markup.extend(SYNTAXES.map(|syntax| syntax.sample()));
        let is_control = |&(id, name): &(u32, &str)| {
            let is_tag = name.contains(char::is_alphanumeric) && start_char(name).is_some();
            let has_bars = name.starts_with("<|") || name.starts_with("<｜");
            tokenizer.vocabulary().is_special(id) || (is_tag && (has_bars || markup.contains(name)))
        };
        let tokens: Vec<_> = tokenizer.added_tokens().filter(is_control).collect();
        let start_chars: HashSet<_> = tokens.iter().filter_map(|(_, name)| start_char(name)).collect();
        let mut start_chars = Vec::from_iter(start_chars);
        start_chars.extend(tokenizer.chars_normalized_to(&start_chars));
        let names = tokens.iter().filter_map(|(_, name)| bare_name(name)).map(String::from).collect();
        Self { ids: tokens.iter().map(|&(id, _)| id).collect(), start_chars, names }
    }

    /// Renders a conversation, and finds the start characters in the prompt that came from the request.
    pub fn render(
        &self,
        render: impl Fn(&Conversation) -> Result<String, TemplateError>,
        answer_markup: &[String],
        mut conversation: Conversation,
        tokenizer: &Tokenizer,
    ) -> Result<RenderedPrompt, TemplateError> {
        let plain = RenderedPrompt::trusted(render(&conversation)?);
        let mut sentinel = Sentinel::new(&self.start_chars, &self.names, answer_markup);
        if !sentinel.mark(&mut conversation) {
            return Ok(plain);
        }
        let guarded = sentinel.remove_from(&render(&conversation)?);
        // The texts differ only if the template looks inside messages. The plain text is then the one that the model
        // expects, and it is safe if both have the same control tokens.
        let prefers_plain =
            guarded.text != plain.text && self.trusted_ids(&plain, tokenizer) == self.trusted_ids(&guarded, tokenizer);
        Ok(if prefers_plain { plain } else { guarded })
    }

    /// The control tokens that the model writes within its own turn. They are allowed in assistant and system messages,
    /// since history repeats them and instructions quote them.
    pub fn answer_markup(&self, renderer: &dyn ChatRenderer, tokenizer: &Tokenizer) -> Vec<String> {
        let calls = renderer.tool_syntax().sample();
        let in_calls = tokenizer.added_tokens().filter(|(id, name)| self.ids.contains(id) && calls.contains(name));
        in_calls.map(|(_, name)| name).chain(ReasoningTags::of(tokenizer).pair()).map(String::from).collect()
    }

    /// The ids of a prompt's control tokens, in order, without those that the request spelled out.
    fn trusted_ids(&self, prompt: &RenderedPrompt, tokenizer: &Tokenizer) -> Vec<u32> {
        let is_trusted =
            |token: &LocatedToken| self.ids.contains(&token.id) && !self.is_spelled(token, &prompt.untrusted_offsets);
        tokenizer.find_added_tokens(&prompt.text).into_iter().filter(is_trusted).map(|token| token.id).collect()
    }

    /// True if `token` is a control token, and one of its characters came from the request.
    fn is_spelled(&self, token: &LocatedToken, untrusted_offsets: &[usize]) -> bool {
        let first_after_start = untrusted_offsets.partition_point(|&offset| offset <= token.bytes.start);
        let has_untrusted_char =
            untrusted_offsets.get(first_after_start).is_some_and(|&offset| offset <= token.bytes.end);
        self.ids.contains(&token.id) && has_untrusted_char
    }

    /// Tokenises a prompt with its spelled-out control tokens as ordinary text. Returns `None` if it has none, so that
    /// it can be tokenised in the usual way.
    pub fn encode_if_spelled(
        &self,
        text: &str,
        untrusted_offsets: &[usize],
        tokenizer: &Tokenizer,
    ) -> Result<Option<Vec<LocatedToken>>, EncodeError> {
        if untrusted_offsets.is_empty() {
            return Ok(None);
        }
        let (spelled, kept): (Vec<_>, Vec<_>) =
            tokenizer.find_added_tokens(text).into_iter().partition(|token| self.is_spelled(token, untrusted_offsets));
        if spelled.is_empty() {
            return Ok(None);
        }
        tokenizer.encode_keeping_added(text, &kept, |id| self.ids.contains(&id)).map(Some)
    }
}

/// The first punctuation character of a token. ASCII is preferred, since `▁` stands for a space in SentencePiece's
/// tokens.
fn start_char(name: &str) -> Option<char> {
    let is_symbol = |character: &char| !character.is_alphanumeric() && !character.is_whitespace();
    name.chars().find(char::is_ascii_punctuation).or_else(|| name.chars().find(is_symbol))
}
