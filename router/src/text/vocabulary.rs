//! `Vocabulary`, a table of each token's bytes, which is built once so that decoding is a look-up.

use std::borrow::Cow;

use tokenizers::{Decoder, DecoderWrapper, Tokenizer};

#[derive(Clone, Default)]
struct Entry {
    bytes: Box<[u8]>,
    special: bool,
}

/// The bytes of every token, by id.
pub struct Vocabulary {
    entries: Vec<Entry>,
    adds_leading_space: bool,
}

impl Vocabulary {
    pub(super) fn new(tokenizer: &Tokenizer) -> tokenizers::Result<Self> {
        let stages = tokenizer.get_decoder().map_or_else(Vec::new, decoder_stages);
        let byte_level = stages.iter().any(|stage| matches!(stage, DecoderWrapper::ByteLevel(_)));
        let byte_fallback = stages.iter().any(|stage| matches!(stage, DecoderWrapper::ByteFallback(_)));
        let decode = |tokens: &[&str]| match tokenizer.get_decoder() {
            Some(decoder) => decoder.decode(tokens.iter().map(|&token| token.into()).collect()),
            None => Ok(tokens.join(" ")),
        };

        let added = tokenizer.get_added_tokens_decoder();
        let mut entries = Vec::new();
        for (token, id) in tokenizer.get_vocab(true) {
            let special = added.get(&id).is_some_and(|token| token.special);
            let bytes = if special {
                token.into_bytes()
            } else if byte_level {
                let bytes: Option<Vec<_>> = token.chars().map(byte_level_byte).collect();
                // An added token is plain text, even if its letters are also symbols of bytes, as DeepSeek's `ü` is.
                let is_spelled = |bytes: &Vec<_>| !added.contains_key(&id) || may_be_in_text(bytes);
                bytes.filter(is_spelled).unwrap_or_else(|| token.into_bytes())
            } else if let Some(byte) = fallback_byte(&token).filter(|_| byte_fallback) {
                vec![byte]
            } else {
                // The token is decoded after another, since decoders treat the first token of a text differently.
                let text = decode(&["a", &token])?;
                text.strip_prefix('a').unwrap_or(&text).into()
            };
            entries.resize(entries.len().max(id as usize + 1), Entry::default());
            entries[id as usize] = Entry { bytes: bytes.into(), special };
        }
        Ok(Self { entries, adds_leading_space: decode(&["▁a"])? == "a" })
    }

    /// The token's bytes. They are empty for an id that the tokenizer does not know, since models pad their
    /// vocabularies.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.entries.get(id as usize).map_or(&[], |entry| &entry.bytes)
    }

    /// The token's text on its own, with U+FFFD for any incomplete character.
    pub fn text(&self, id: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(id))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.entries.get(id as usize).is_some_and(|entry| entry.special)
    }

    /// True if encoding puts a space before a text, as SentencePiece does.
    pub(super) fn adds_leading_space(&self) -> bool {
        self.adds_leading_space
    }
}

fn decoder_stages(decoder: &DecoderWrapper) -> Vec<&DecoderWrapper> {
    match decoder {
        DecoderWrapper::Sequence(stages) => stages.get_decoders().iter().flat_map(decoder_stages).collect(),
        stage => vec![stage],
    }
}

/// The byte that a symbol of byte-level BPE stands for. A printable Latin-1 byte is written as itself, and the others
/// in order from U+0100.
pub(super) fn byte_level_byte(symbol: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(symbol) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(symbol as usize - 0x100),
    }
}

/// True for whole characters, and for one byte of a character.
fn may_be_in_text(bytes: &[u8]) -> bool {
    matches!(bytes, [0x80..=0xBF | 0xC2..=0xF4]) || str::from_utf8(bytes).is_ok()
}

/// The byte of a SentencePiece byte-fallback token, such as `<0xE4>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::text::test_tokenizers::{build, byte_level};

    #[test]
    fn an_added_token_of_latin_letters_is_plain_text_unless_it_is_a_byte_of_a_character() {
        let mut json = byte_level();
        for content in ["ü", "café", "é"] {
            json["added_tokens"].as_array_mut().unwrap().push(json!({
                "id": 0, "content": content, "special": false, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false,
            }));
        }
        let tokenizer = build(&json, None);
        // The first byte of 雨 has the symbol é.
        let text = "für café 雨";
        let ids = tokenizer.encode(text).unwrap();
        let bytes: Vec<_> = ids.iter().flat_map(|&id| tokenizer.vocabulary().bytes(id)).copied().collect();
        assert_eq!(bytes, text.as_bytes());
    }
}
