//! Incremental detokenisation, whose cost for each token does not depend on how many came before.

use std::mem;
use std::sync::Arc;

use super::vocabulary::Vocabulary;

/// Turns one sequence's tokens into text as they are generated.
pub struct Detokenizer {
    vocabulary: Arc<Vocabulary>,
    keep_special: bool,
    /// Special tokens that appear in the text even without `keep_special`.
    kept_special: Vec<u32>,
    /// Whether the next token starts the text, so that a space before it was added by the tokenizer.
    drop_space: bool,
    /// The first bytes of a character whose remaining bytes have not come.
    incomplete: Vec<u8>,
}

impl Detokenizer {
    /// Creates a detokenizer for the tokens that follow `context`.
    pub fn new(vocabulary: Arc<Vocabulary>, context: &[u32], keep_special: bool) -> Self {
        let at_start = context.iter().all(|&id| vocabulary.is_special(id));
        let drop_space = at_start && vocabulary.adds_leading_space();
        Self { vocabulary, keep_special, kept_special: Vec::new(), drop_space, incomplete: Vec::new() }
    }

    /// Keeps these special tokens in the text in any case.
    pub fn with_kept_special(self, special: &[u32]) -> Self {
        Self { kept_special: special.to_vec(), ..self }
    }

    /// Returns the characters that this token completes. Bytes that are not UTF-8 become U+FFFD.
    pub fn push(&mut self, id: u32) -> String {
        let mut piece = self.vocabulary.bytes(id);
        if piece.is_empty()
            || (self.vocabulary.is_special(id) && !self.keep_special && !self.kept_special.contains(&id))
        {
            return String::new();
        }
        if mem::take(&mut self.drop_space) {
            piece = piece.strip_prefix(b" ").unwrap_or(piece);
        }
        self.incomplete.extend_from_slice(piece);
        let complete = self.incomplete.len() - incomplete_tail_length(&self.incomplete);
        let text = String::from_utf8_lossy(&self.incomplete[..complete]).into_owned();
        self.incomplete.drain(..complete);
        text
    }

    /// Returns U+FFFD if the text ends part-way through a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&mem::take(&mut self.incomplete)).into_owned()
    }
}

/// The number of bytes at the end that begin a character, and that more bytes could complete.
fn incomplete_tail_length(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::text::Tokenizer;
    use crate::text::test_tokenizers::{build, byte_level, metaspace, sentencepiece};

    fn pieces(tokenizer: &Tokenizer, context: &[u32], ids: &[u32], special: bool) -> Vec<String> {
        let mut detokenizer = Detokenizer::new(tokenizer.vocabulary().clone(), context, special);
        let mut pieces: Vec<_> = ids.iter().map(|&id| detokenizer.push(id)).collect();
        pieces.push(detokenizer.finish());
        pieces
    }

    fn library(json: &Value) -> tokenizers::Tokenizer {
        json.to_string().parse().unwrap()
    }

    #[test]
    fn a_character_of_three_tokens_comes_once_and_whole() {
        for json in [byte_level(), sentencepiece()] {
            let tokenizer = build(&json, None);
            let ids = tokenizer.encode("a海").unwrap();
            assert_eq!(pieces(&tokenizer, &ids[..1], &ids[1..], false), ["", "", "海", ""]);
            assert_eq!(pieces(&tokenizer, &ids[..1], &ids[1..3], false), ["", "", "\u{fffd}"]);
        }
    }

    #[test]
    fn a_continuation_keeps_its_first_space() {
        for json in [sentencepiece(), metaspace()] {
            let tokenizer = build(&json, None);
            let ids = tokenizer.encode("a  b").unwrap();
            assert_eq!(pieces(&tokenizer, &ids[..1], &ids[1..], false).concat(), "  b");
        }
    }

    #[test]
    fn any_byte_level_ids_decode_as_the_library_decodes_them() {
        let tokenizer = build(&byte_level(), None);
        let library = library(&byte_level());
        // The range includes ids past the end of the vocabulary.
        let ids = prop::collection::vec(0..280_u32, 0..40);
        proptest!(crate::fixed_seed(512), |(ids in ids, special: bool)| {
            let expected = library.decode(&ids, !special).unwrap();
            prop_assert_eq!(pieces(&tokenizer, &[], &ids, special).concat(), expected);
        });
    }

    #[test]
    fn sentencepiece_text_decodes_as_the_library_decodes_it() {
        for (json, texts) in [(sentencepiece(), "[ab \né海🌊]{0,16}"), (metaspace(), "[ab ]{0,16}")] {
            let tokenizer = build(&json, None);
            let library = library(&json);
            proptest!(crate::fixed_seed(128), |(text in texts)| {
                let ids = tokenizer.encode_prompt(&text, None).unwrap();
                let expected = library.decode(&ids, true).unwrap();
                prop_assert_eq!(pieces(&tokenizer, &[], &ids, false).concat(), expected);
            });
        }
    }
}
