//! Tokenisation in which chosen occurrences of added tokens are treated as ordinary text.
//!
//! The tokenizers library matches every added token wherever it occurs. This module runs the library's own stages, with
//! the caller's list of matches in place of that step.

use std::ops::Range;

use tokenizers::normalizer::Range as Bytes;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Split, Token,
};

use super::tokenizer::{EncodeError, LocatedToken, Tokenizer, located_tokens};

impl Tokenizer {
    /// The added tokens that `encode` would find in a text.
    pub fn find_added_tokens(&self, text: &str) -> Vec<LocatedToken> {
        let found = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        let splits = found.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        // At this stage, only the splits that are added tokens have been tokenised.
        splits
            .filter_map(|(_, (start, end), tokens)| {
                Some(LocatedToken { id: tokens.as_ref()?.first()?.id, bytes: start..end })
            })
            .collect()
    }

    /// Encodes a text with no added tokens but `kept`, which is a subset of `find_added_tokens`. The text between them
    /// is tokenised as ordinary text, and yields no id for which `is_reserved` is true.
    pub fn encode_keeping_added(
        &self,
        text: &str,
        kept: &[LocatedToken],
        is_reserved: impl Fn(u32) -> bool,
    ) -> Result<Vec<LocatedToken>, EncodeError> {
        let encode = || {
            let mut pieces = PreTokenizedString::from(text);
            pieces.split(|_, whole| self.split_around(&whole, kept))?;
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|word| self.tokenize_word(word.get(), &is_reserved))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        let encoding = encode().map_err(EncodeError)?;
        Ok(located_tokens(&encoding))
    }

    /// Splits a text into the `kept` tokens and the normalised text between them.
    fn split_around(&self, whole: &NormalizedString, kept: &[LocatedToken]) -> tokenizers::Result<Vec<Split>> {
        let slice = |bytes: Range<usize>| whole.slice(Bytes::Normalized(bytes)).ok_or("a token splits a character");
        let ordinary = |bytes: Range<usize>| -> tokenizers::Result<Split> {
            let mut text = slice(bytes)?;
            if let Some(normalizer) = self.inner.get_normalizer() {
                normalizer.normalize(&mut text)?;
            }
            Ok(text.into())
        };
        let mut splits = Vec::new();
        let mut position = 0;
        for LocatedToken { id, bytes } in kept {
            if position < bytes.start {
                splits.push(ordinary(position..bytes.start)?);
            }
            let token = Token::new(*id, String::new(), (0, bytes.len()));
            splits.push((slice(bytes.clone())?, Some(vec![token])).into());
            position = bytes.end;
        }
        if position < whole.len() {
            splits.push(ordinary(position..whole.len())?);
        }
        Ok(splits)
    }

    /// Tokenises one word. The model's own vocabulary may list an added token too, so any reserved token that it yields
    /// is tokenised again, one character at a time.
    fn tokenize_word(&self, word: &str, is_reserved: &impl Fn(u32) -> bool) -> tokenizers::Result<Vec<Token>> {
        let model = self.inner.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let Some(name) = word.get(start..end).filter(|_| is_reserved(token.id)) else {
                tokens.push(token);
                continue;
            };
            for (offset, character) in name.char_indices() {
                let char_start = start + offset;
                let char_end = char_start + character.len_utf8();
                let pieces = model.tokenize(&word[char_start..char_end])?;
                tokens.extend(pieces.into_iter().map(|piece| Token { offsets: (char_start, char_end), ..piece }));
            }
        }
        Ok(tokens)
    }

    /// The other characters that the normaliser turns into one of `targets`, as NFKC turns `＜` into `<`.
    ///
    /// The list is empty unless some added token is matched after normalisation.
    pub fn chars_normalized_to(&self, targets: &[char]) -> Vec<char> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let Some(normalizer) = self.inner.get_normalizer().filter(|_| added.values().any(|token| token.normalized))
        else {
            return Vec::new();
        };
        let normalizes_to_target = |other: &char| {
            let mut text = NormalizedString::from(other.to_string());
            normalizer.normalize(&mut text).is_ok() && text.get().ends_with(targets)
        };
        ('\u{80}'..='\u{ffff}').filter(|other| !other.is_alphanumeric()).filter(normalizes_to_target).collect()
    }
}
