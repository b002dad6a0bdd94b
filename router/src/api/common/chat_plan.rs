//! From a conversation to a plan, and from tokens to parts: the path that all chat dialects share.

use super::error::ApiError;
use super::response::headers::StatsHeaders;
use super::server::Server;
use crate::chat::{Conversation, OutputParser, Segment};
use crate::generation::{Error, Options, Output, Plan};
use crate::limits::MAX_LISTED_TOKENS;

/// A prompt with no more bytes for each token of the limit than prose has is cheap, compared to serving it.
const USUAL_BYTES_PER_TOKEN: usize = 4;

pub struct PreparedChat {
    pub parser: OutputParser,
    pub prompt_tokens: usize,
    pub headers: StatsHeaders,
}

impl Server {
    /// Refuses a prompt that is far too long, without tokenising all of it.
    pub fn check_prompt_length(&self, text: &str) -> Result<(), ApiError> {
        let cap = self.info.max_input_tokens;
        if text.len() <= cap.saturating_mul(USUAL_BYTES_PER_TOKEN) { Ok(()) } else { self.check_count(text, cap) }
    }

    /// The same for a route that only tokenises. Clients use those to learn by how much a text is too long.
    pub fn check_tokenize_length(&self, text: &str) -> Result<(), ApiError> {
        self.check_count(text, MAX_LISTED_TOKENS.max(self.info.max_input_tokens))
    }

    fn check_count(&self, text: &str, cap: usize) -> Result<(), ApiError> {
        let least = self.generator.tokenizer().min_tokens_if_over(text, cap)?;
        least.map_or(Ok(()), |least| Err(Error::InputFarTooLong { cap, least }.into()))
    }

    pub fn plan_chat(
        &self,
        conversation: Conversation,
        mut options: Options,
    ) -> Result<(Plan, PreparedChat), ApiError> {
        let tokenizer = self.generator.tokenizer();
        let prompt = self.chat.prompt(conversation, tokenizer)?;
        self.check_prompt_length(&prompt.text)?;
        options.grammar = prompt.grammar(tokenizer)?;
        options.markers = prompt.markers(tokenizer);
        let ids = prompt.ids(tokenizer)?;
        let headers = StatsHeaders::new(&self.info, prompt.text.chars().count());
        let turn = PreparedChat { parser: prompt.parser(), prompt_tokens: ids.len(), headers };
        Ok((self.generator.plan(&[ids], options)?, turn))
    }
}

/// The parts that a stretch of an answer makes certain.
pub fn parse_output(parser: &mut OutputParser, output: &Output) -> Vec<Segment> {
    parser.read(output.tokens.iter().map(|token| token.text.as_str()), output.summary.is_some())
}

/// An id that is unique and fits every provider's pattern.
pub fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..) >> 32)
}
