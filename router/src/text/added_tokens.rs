//! Tokenising a text in which some added tokens' names are only text.

use std::ops::Range;

use tokenizers::normalizer::Range as Bytes;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Split, Token,
};

use super::tokenizer::{EncodeError, LocatedToken, Tokenizer};

impl Tokenizer {
    /// The added tokens that encoding would find in a text.
    pub fn find_added_tokens(&self, text: &str) -> Vec<LocatedToken> {
        let found = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        let splits = found.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        splits.filter_map(|(_, (start, end), tokens)| Some((tokens.as_ref()?.first()?.id, start..end))).collect()
    }

    /// As `spans`, with no added token but `kept`, which are some of `find_added_tokens`. The text between them is tokenised
    /// as a whole, and gives no id that `is_reserved`.
    pub fn encode_keeping_added(
        &self,
        text: &str,
        kept: &[LocatedToken],
        is_reserved: impl Fn(u32) -> bool,
    ) -> Result<Vec<LocatedToken>, EncodeError> {
        let encode = || {
            let mut pieces = PreTokenizedString::from(text);
            pieces.split(|_, whole| self.split_at(&whole, kept))?;
            if let Some(splitter) = self.inner.get_pre_tokenizer() {
                splitter.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|word| self.tokenize_word(word.get(), &is_reserved))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        let encoding = encode().map_err(EncodeError)?;
        let places = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(places).collect())
    }

    fn split_at(&self, whole: &NormalizedString, kept: &[LocatedToken]) -> tokenizers::Result<Vec<Split>> {
        let slice = |bytes: Range<usize>| whole.slice(Bytes::Normalized(bytes)).ok_or("a token splits a character");
        let ordinary = |bytes: Range<usize>| -> tokenizers::Result<Split> {
            let mut text = slice(bytes)?;
            self.inner.get_normalizer().map(|normalizer| normalizer.normalize(&mut text)).transpose()?;
            Ok(text.into())
        };
        let (mut splits, mut done) = (Vec::new(), 0);
        for (id, bytes) in kept {
            splits.extend((done < bytes.start).then(|| ordinary(done..bytes.start)).transpose()?);
            let token = Token::new(*id, String::new(), (0, bytes.len()));
            splits.push((slice(bytes.clone())?, Some(vec![token])).into());
            done = bytes.end;
        }
        splits.extend((done < whole.len()).then(|| ordinary(done..whole.len())).transpose()?);
        Ok(splits)
    }

    /// A model's own vocabulary may list an added token too. Where it chooses one, that is spelled letter by letter.
    fn tokenize_word(&self, word: &str, is_reserved: &impl Fn(u32) -> bool) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.inner.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let Some(name) = word.get(start..end).filter(|_| is_reserved(token.id)) else {
                tokens.push(token);
                continue;
            };
            for (offset, letter) in name.char_indices() {
                let offsets = (start + offset, start + offset + letter.len_utf8());
                let pieces = model.tokenize(&word[offsets.0..offsets.1])?;
                tokens.extend(pieces.into_iter().map(|piece| Token { offsets, ..piece }));
            }
        }
        Ok(tokens)
    }

    /// The characters, beside these, that the normaliser turns into one of them, as NFKC turns `＜` into `<`.
    pub fn chars_normalized_to(&self, letters: &[char]) -> Vec<char> {
        let is_matched_after = |token: &tokenizers::AddedToken| token.normalized;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let Some(normalizer) = self.inner.get_normalizer().filter(|_| added.values().any(is_matched_after)) else {
            return Vec::new();
        };
        let becomes_one = |other: &char| {
            let mut text = NormalizedString::from(other.to_string());
            normalizer.normalize(&mut text).is_ok() && text.get().ends_with(letters)
        };
        ('\u{80}'..='\u{ffff}').filter(|other| !other.is_alphanumeric()).filter(becomes_one).collect()
    }
}
