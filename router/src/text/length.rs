//! Bounds the work of tokenising a text that is far too long.
//!
//! Tokenising takes hundreds of bytes of memory for each byte of text. So a long text is first counted in slices, from
//! its end, and the count stops as soon as there are too many tokens.

use super::tokenizer::{EncodeError, Tokenizer};

const SLICE_BYTES: usize = 16 * 1024;
/// The tokens subtracted from each slice's count. Cutting a word in two never adds this many, so the count is a lower
/// bound.
const SLACK_TOKENS: usize = 64;

/// A text this short is cheap to tokenise whatever it holds, and its refusal can then give the exact count.
const MAX_SHORT_TEXT_BYTES: usize = 128 * 1024;

/// The end of a text, which has more tokens than a limit.
struct Tail {
    /// The byte offset at which it starts.
    start: usize,
    /// A lower bound on its number of tokens.
    min_tokens: usize,
}

impl Tokenizer {
    /// If a text is long and certainly has more than `limit` tokens, returns a lower bound on them and an estimate.
    ///
    /// The estimate supposes that the rest of the text is as dense as the part that was counted.
    pub fn count_if_over(&self, text: &str, limit: usize) -> Result<Option<(usize, usize)>, EncodeError> {
        let tail = self.tail_over_limit(text, limit)?;
        Ok(tail.map(|Tail { start, min_tokens }| (min_tokens, min_tokens * text.len() / (text.len() - start))))
    }

    /// Returns an end of the text whose last `count` tokens are those of the whole text.
    pub(super) fn tail_with_last_tokens<'a>(&self, text: &'a str, count: usize) -> Result<&'a str, EncodeError> {
        Ok(match self.tail_over_limit(text, count)? {
            // One more slice keeps the cut far from the tokens that are wanted.
            Some(tail) => &text[slice_start(text, tail.start)..],
            None => text,
        })
    }

    /// Finds the shortest tail of whole slices that has more than `limit` tokens. A short text is not searched.
    fn tail_over_limit(&self, text: &str, limit: usize) -> Result<Option<Tail>, EncodeError> {
        if text.len() <= MAX_SHORT_TEXT_BYTES.max(limit) {
            return Ok(None);
        }
        let mut min_tokens = 0;
        let mut end = text.len();
        while end > 0 {
            let start = slice_start(text, end);
            min_tokens += self.encode(&text[start..end])?.len().saturating_sub(SLACK_TOKENS);
            if min_tokens > limit {
                return Ok(Some(Tail { start, min_tokens }));
            }
            end = start;
        }
        Ok(None)
    }
}

/// The start of the slice that ends at `end`, on a character boundary.
fn slice_start(text: &str, end: usize) -> usize {
    (end.saturating_sub(SLICE_BYTES)..end).find(|&start| text.is_char_boundary(start)).unwrap_or(0)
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
            assert_eq!(tokenizer.count_if_over(&text, ids.len()).unwrap(), None);
            let (min_tokens, estimate) = tokenizer.count_if_over(&text, 1000).unwrap().unwrap();
            assert!((1001..ids.len() / 4).contains(&min_tokens), "{min_tokens}");
            assert!(estimate.abs_diff(ids.len()) < ids.len() / 20, "{estimate}");
            assert_eq!(tokenizer.encode_prompt(&text, Some(9000)).unwrap(), ids[ids.len() - 9000..]);
        }
    }
}
