//! The `echo` option of completions, which returns the prompt before the answer.

use std::sync::Arc;

use crate::text::{Detokenizer, Vocabulary};

/// A prompt's text, and the place of each of its tokens in that text.
pub struct Echo {
    pub text: String,
    pub first_token: u32,
    /// For each token, the character of `text` at which it starts.
    pub offsets: Vec<usize>,
}

impl Echo {
    /// `given` is the prompt's text, unless it came as ids. `ids` is not empty.
    pub fn new(vocabulary: &Arc<Vocabulary>, given: Option<&str>, ids: &[u32], keep_special: bool) -> Self {
        let keep_special = keep_special || given.is_some();
        let mut detokenizer = Detokenizer::new(vocabulary.clone(), &[], keep_special);
        let pieces: Vec<_> = ids.iter().map(|&id| detokenizer.push(id)).collect();
        let text = given.map_or_else(|| pieces.concat() + &detokenizer.finish(), String::from);

        // What the tokenizer added, such as BOS or a leading space, is not in the text.
        let mut rest = text.as_str();
        let mut offset = 0;
        let mut offsets = Vec::with_capacity(ids.len());
        for piece in &pieces {
            offsets.push(offset);
            let spellings = [piece, piece.strip_prefix(' ').unwrap_or(piece)];
            if let Some(found) = spellings.into_iter().find(|&spelling| rest.starts_with(spelling)) {
                rest = &rest[found.len()..];
                offset += found.chars().count();
            }
        }
        Self { text, first_token: ids[0], offsets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::test_tokenizers::{build, sentencepiece};

    #[test]
    fn offsets_count_characters_of_the_text_as_it_was_given() {
        let tokenizer = build(&sentencepiece(), None);
        // BOS, "▁a", three bytes, "▁b".
        let ids = tokenizer.encode_prompt("a海 b", None).unwrap();
        for given in [Some("a海 b"), None] {
            let echo = Echo::new(tokenizer.vocabulary(), given, &ids, false);
            assert_eq!((echo.text.as_str(), echo.offsets), ("a海 b", vec![0, 0, 1, 1, 1, 2]));
        }
    }
}
