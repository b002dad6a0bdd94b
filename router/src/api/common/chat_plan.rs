//! From a conversation to a plan, and from tokens to parts: the path that all chat dialects share.

use super::error::ApiError;
use super::response::headers::Headers;
use super::server::Server;
use crate::chat::{Conversation, Parser, Part};
use crate::generation::{Error, Options, Output, Plan};
use crate::limits::MAX_LISTED_TOKENS;

/// A prompt with no more bytes for each token of the limit than prose has is cheap, compared to serving it.
const USUAL_BYTES_PER_TOKEN: usize = 4;

pub struct Turn {
    pub parser: Parser,
    pub prompt_tokens: usize,
    pub headers: Headers,
}

impl Server {
    /// Refuses a prompt that is far too long, without tokenising all of it.
    pub fn check_length(&self, text: &str) -> Result<(), ApiError> {
        let cap = self.info.max_input_tokens;
        if text.len() <= cap.saturating_mul(USUAL_BYTES_PER_TOKEN) { Ok(()) } else { self.check_count(text, cap) }
    }

    /// The same for a route that only tokenises. Clients use those to learn by how much a text is too long.
    pub fn check_listable(&self, text: &str) -> Result<(), ApiError> {
        self.check_count(text, MAX_LISTED_TOKENS.max(self.info.max_input_tokens))
    }

    fn check_count(&self, text: &str, cap: usize) -> Result<(), ApiError> {
        let least = self.generator.tokenizer().count_beyond(text, cap)?;
        least.map_or(Ok(()), |least| Err(Error::InputFarTooLong { cap, least }.into()))
    }

    pub fn plan_turn(&self, conversation: Conversation, mut options: Options) -> Result<(Plan, Turn), ApiError> {
        let tokenizer = self.generator.tokenizer();
        let prompt = self.chat.prompt(conversation, tokenizer)?;
        self.check_length(&prompt.text)?;
        options.grammar = prompt.grammar(tokenizer)?;
        options.markers = prompt.markers(tokenizer);
        let ids = prompt.ids(tokenizer)?;
        let headers = Headers::new(&self.info, prompt.text.chars().count());
        let turn = Turn { parser: prompt.parser(), prompt_tokens: ids.len(), headers };
        Ok((self.generator.plan(&[ids], options)?, turn))
    }
}

/// The parts that a stretch of an answer makes certain.
pub fn parts(parser: &mut Parser, output: &Output) -> Vec<Part> {
    parser.read(output.tokens.iter().map(|token| token.text.as_str()), output.summary.is_some())
}

/// An id that is unique and fits every provider's pattern.
pub fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..) >> 32)
}
