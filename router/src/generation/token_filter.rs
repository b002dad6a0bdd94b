//! vLLM's `allowed_token_ids` and `bad_words`, which the shards apply as masks.

use super::error::Error;
use super::options::{check_count, check_token_ids};
use crate::protocol::BadWord;
use crate::text::Tokenizer;

const MAX_BAD_WORDS: usize = 1024;
const MAX_BAD_WORD_BYTES: usize = 128;
/// The most token ids in a request's filters, counted once for each choice, since each is sent to the shards with its
/// own copy. It exceeds the largest published vocabularies.
const MAX_FILTER_IDS: usize = 300_000;

/// The tokens that a request's outputs may not have, before validation.
#[derive(Default)]
pub struct TokenFilter {
    /// If this is set, no other token is generated, not even EOS.
    pub allowed_token_ids: Option<Vec<u32>>,
    pub bad_words: Vec<String>,
}

impl TokenFilter {
    /// Validates the allowed ids, and returns their wire form, in which an empty list allows all.
    pub(super) fn allowed_ids(&self, vocab_size: u32, num_choices: usize) -> Result<Vec<u32>, Error> {
        let Some(ids) = &self.allowed_token_ids else { return Ok(Vec::new()) };
        if ids.is_empty() {
            return Err(Error::invalid("allowed_token_ids", "cannot be empty"));
        }
        check_size("allowed_token_ids", ids.len(), num_choices)?;
        check_token_ids("allowed_token_ids", ids, vocab_size)?;
        Ok(ids.clone())
    }

    /// Tokenises each bad word as it is written at the start of a text, and as it is after a space.
    pub(super) fn encode_bad_words(
        &self,
        tokenizer: &Tokenizer,
        vocab_size: u32,
        num_choices: usize,
    ) -> Result<Vec<BadWord>, Error> {
        check_count("bad_words", self.bad_words.len(), MAX_BAD_WORDS)?;
        let mut encoded = Vec::new();
        for word in &self.bad_words {
            if word.is_empty() || word.len() > MAX_BAD_WORD_BYTES {
                return Err(Error::invalid(
                    "bad_words",
                    format!("strings must be 1 to {MAX_BAD_WORD_BYTES} bytes long"),
                ));
            }
            let spellings = match word.trim_start() {
                "" => vec![word.clone()],
                bare => vec![bare.to_owned(), format!(" {bare}")],
            };
            for spelling in spellings {
                let token_ids = tokenizer
                    .encode(&spelling)
                    .map_err(|error| Error::invalid("bad_words", format!("is not valid: {error}")))?;
                // The model cannot write a token that only the tokenizer has.
                if !token_ids.is_empty() && token_ids.iter().all(|&id| id < vocab_size) {
                    encoded.push(BadWord { token_ids });
                }
            }
        }
        check_size("bad_words", encoded.iter().map(|word| word.token_ids.len()).sum(), num_choices)?;
        Ok(encoded)
    }
}

fn check_size(parameter: &'static str, num_ids: usize, num_choices: usize) -> Result<(), Error> {
    let total = num_ids * num_choices;
    if total > MAX_FILTER_IDS {
        let rule = format!("may have up to {MAX_FILTER_IDS} tokens, counted once for each choice. Given: {total}");
        return Err(Error::invalid(parameter, rule));
    }
    Ok(())
}
