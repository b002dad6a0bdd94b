//! Bounds the work of tokenising a text that is far too long.
//!
//! The tokenizer takes about a microsecond and 250 bytes of memory for each byte. So a long text is first counted in
//! pieces, which stops as soon as there are too many tokens.

use std::iter;

use super::tokenizer::{EncodeError, Tokenizer};

const WINDOW_BYTES: usize = 16 * 1024;
/// A cut between pieces splits a word, which never adds this many tokens.
const SLACK_TOKENS: usize = 64;

/// A text this short is cheap whatever it holds, and its refusal gives the exact count.
const MAX_SHORT_TEXT_BYTES: usize = 128 * 1024;

impl Tokenizer {
    /// If a text is long and surely has more than `limit` tokens, a number of tokens that it has at least.
    pub fn min_tokens_if_over(&self, text: &str, limit: usize) -> Result<Option<usize>, EncodeError> {
        Ok(self.tail_over_limit(text, limit)?.map(|(_, tokens)| tokens))
    }

    /// An end of the text that has the same last `count` tokens.
    pub(super) fn tail_with_last_tokens<'a>(&self, text: &'a str, count: usize) -> Result<&'a str, EncodeError> {
        // One more piece keeps the cut far from the tokens that are wanted.
        Ok(self.tail_over_limit(text, count)?.map_or(text, |(start, _)| &text[window_start(text, start)..]))
    }

    /// The start of the fewest last pieces that have more than `limit` tokens, and their least number of tokens.
    fn tail_over_limit(&self, text: &str, limit: usize) -> Result<Option<(usize, usize)>, EncodeError> {
        if text.len() <= MAX_SHORT_TEXT_BYTES.max(limit) {
            return Ok(None);
        }
        let mut tokens = 0;
        for end in iter::successors(Some(text.len()), |&end| Some(window_start(text, end))).take_while(|&end| end > 0) {
            let start = window_start(text, end);
            tokens += self.encode(&text[start..end])?.len().saturating_sub(SLACK_TOKENS);
            if tokens > limit {
                return Ok(Some((start, tokens)));
            }
        }
        Ok(None)
    }
}

/// The start of the piece that ends at `end`.
fn window_start(text: &str, end: usize) -> usize {
    (end.saturating_sub(WINDOW_BYTES)..end).find(|&start| text.is_char_boundary(start)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use crate::text::test_tokenizers::{build, byte_level, sentencepiece};

    #[test]
    fn a_text_is_refused_early_only_if_it_is_too_long_and_keeps_its_last_tokens() {
        let text = " ab ab ab ab ab ab ab海".repeat(7000);
        for json in [byte_level(), sentencepiece()] {
            let tokenizer = build(&json, Some(false));
            let ids = tokenizer.encode(&text).unwrap();
            assert_eq!(tokenizer.min_tokens_if_over(&text, ids.len()).unwrap(), None);
            let min_tokens = tokenizer.min_tokens_if_over(&text, 1000).unwrap().unwrap();
            assert!((1001..ids.len() / 4).contains(&min_tokens), "{min_tokens}");
            assert_eq!(tokenizer.encode_prompt(&text, Some(9000)).unwrap(), ids[ids.len() - 9000..]);
        }
    }
}
