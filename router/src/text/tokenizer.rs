//! `Tokenizer`: a model's `tokenizer.json` or `tiktoken.model`, with the settings that its other files add.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokenizers::AddedToken;

use super::tiktoken;
use super::vocabulary::Vocabulary;
use crate::files::read_text;
use crate::model_config::ModelConfig;

/// The size limit of a tokenizer's file. The largest published files have about 35 MB.
const MAX_FILE_BYTES: u64 = 200_000_000;
/// The limit on token ids. The largest published vocabularies have about 262,000 tokens.
const MAX_TOKEN_IDS: u32 = 1 << 22;
/// The number of ids that may be beyond the model's `vocab_size`. Many fine-tunes have added tokens that the model
/// lacks, so only a request that uses one is refused.
const MAX_UNKNOWN_IDS: usize = 4096;

/// An error from the tokenizers library while encoding a text.
#[derive(Debug, thiserror::Error)]
#[error("the text cannot be tokenised: {0}")]
pub struct EncodeError(pub(super) tokenizers::Error);

/// A token, and its place in the text that was encoded.
pub struct LocatedToken {
    pub id: u32,
    /// The bytes of the text that the token covers.
    pub bytes: Range<usize>,
}

/// A model's tokenizer, which adds BOS and finds EOS as transformers does.
pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// The tokens with which a raw prompt starts: BOS, or none.
    prefix: Vec<u32>,
    eos_ids: Vec<u32>,
    /// The text and id of each marker: an added token that is special, or that has the form `<...>`.
    markers: Vec<(String, u32)>,
    vocabulary: Arc<Vocabulary>,
}

impl Tokenizer {
    pub fn load(folder: &Path, config: &ModelConfig) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let invalid = |path: &Path, error| anyhow!("{} is not a valid tokenizer: {error}", path.display());
        if let Some(json) = read_text(&path, MAX_FILE_BYTES)? {
            return Self::from_json(&json, config).map_err(|error| invalid(&path, error));
        }
        let ranks_path = folder.join("tiktoken.model");
        let ranks = read_text(&ranks_path, MAX_FILE_BYTES)?
            .with_context(|| format!("{} is missing, and there is no tiktoken.model beside it", path.display()))?;
        let converted = tiktoken::convert(&ranks, config);
        converted.and_then(|inner| Self::new(inner, config)).map_err(|error| invalid(&ranks_path, error))
    }

    /// Writes the tokenizer in the format of `tokenizer.json`.
    pub fn save(&self, path: &Path) -> Result<()> {
        let pretty = false;
        self.inner.save(path, pretty).map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
    }

    pub(super) fn from_json(json: &str, config: &ModelConfig) -> tokenizers::Result<Self> {
        Self::new(json.parse()?, config)
    }

    fn new(mut inner: tokenizers::Tokenizer, config: &ModelConfig) -> tokenizers::Result<Self> {
        check_ids(&inner, config.vocab_size)?;
        // Truncation and padding that are left over from training would silently change prompts.
        inner.with_truncation(None)?.with_padding(None);

        // transformers treats the named tokens as special even if `tokenizer.json` does not.
        let added = inner.get_added_vocabulary().get_vocab();
        let unlisted: Vec<_> = config
            .special_tokens
            .values()
            .filter(|&text| !added.contains_key(text) && inner.token_to_id(text).is_some())
            .map(|text| AddedToken::from(text, true))
            .collect();
        inner.add_special_tokens(unlisted)?;

        let named = |name| inner.token_to_id(config.special_tokens.get(name)?);
        let prefix = match (config.add_bos_token, named("bos_token")) {
            (Some(true), Some(bos)) => vec![bos],
            (Some(false), _) => Vec::new(),
            _ => post_processor_prefix(&inner)?,
        };
        let eos_ids = config.eos_token_ids.iter().copied().chain(named("eos_token")).collect();
        let vocabulary = Arc::new(Vocabulary::new(&inner)?);
        let markers = inner
            .get_added_tokens_decoder()
            .into_iter()
            .filter(|(_, token)| token.special || (token.content.starts_with('<') && token.content.ends_with('>')))
            .map(|(id, token)| (token.content, id))
            .collect();
        Ok(Self { inner, prefix, eos_ids, markers, vocabulary })
    }

    /// Encodes text without adding BOS, as for a chat template's output, which has its own.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, EncodeError> {
        let encoding = self.inner.encode_fast(text, false).map_err(EncodeError)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Encodes a raw prompt, with BOS once if the model wants it. With a `limit`, only the last
    /// tokens are kept, and BOS counts among them.
    pub fn encode_prompt(&self, text: &str, limit: Option<usize>) -> Result<Vec<u32>, EncodeError> {
        let text = match limit {
            Some(limit) => self.tail_with_last_tokens(text, limit)?,
            None => text,
        };
        let ids = self.encode(text)?;
        let body = ids.strip_prefix(self.prefix.as_slice()).unwrap_or(&ids);
        let max_body_tokens = limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.prefix.len()));
        let num_dropped = body.len().saturating_sub(max_body_tokens);
        Ok([&self.prefix, &body[num_dropped..]].concat())
    }

    /// Returns the tokens of `encode`, each with its place in the text.
    pub fn encode_with_offsets(&self, text: &str) -> Result<Vec<LocatedToken>, EncodeError> {
        let encoding = self.inner.encode(text, false).map_err(EncodeError)?;
        Ok(located_tokens(&encoding))
    }

    /// Returns the tokens of `encode_prompt`, each with its place in the text. A BOS that is added covers no bytes.
    pub fn encode_prompt_with_offsets(&self, text: &str) -> Result<Vec<LocatedToken>, EncodeError> {
        let encoding = self.inner.encode(text, false).map_err(EncodeError)?;
        let missing_prefix = if encoding.get_ids().starts_with(&self.prefix) { &[] } else { self.prefix.as_slice() };
        let added = missing_prefix.iter().map(|&id| LocatedToken { id, bytes: 0..0 });
        Ok(added.chain(located_tokens(&encoding)).collect())
    }

    /// A token as the vocabulary spells it, such as `Ġsea`, before any decoding.
    pub fn token_str(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The id and the text of each added token.
    pub fn added_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().iter().map(|(&id, token)| (id, &*token.content))
    }

    /// Finds the first marker token in a text. Of two that start at the same place, the longer wins.
    pub fn find_marker(&self, text: &str) -> Option<LocatedToken> {
        let found = self.markers.iter().filter_map(|(marker, id)| {
            let start = text.find(marker.as_str())?;
            Some(LocatedToken { id: *id, bytes: start..start + marker.len() })
        });
        found.min_by_key(|token| (token.bytes.start, Reverse(token.bytes.end)))
    }

    /// The ids of all marker tokens in a text.
    pub fn markers_in(&self, text: &str) -> Vec<u32> {
        self.markers.iter().filter(|(marker, _)| text.contains(marker.as_str())).map(|&(_, id)| id).collect()
    }

    /// The marker token that is written exactly as `text`.
    pub fn marker_id(&self, text: &str) -> Option<u32> {
        self.markers.iter().find(|(marker, _)| marker == text).map(|&(_, id)| id)
    }

    /// The ids that end an answer.
    pub fn eos_ids(&self) -> &[u32] {
        &self.eos_ids
    }

    /// The special token that is written exactly as `text`.
    pub fn special_id(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text).filter(|&id| self.vocabulary.is_special(id))
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }
}

pub(super) fn located_tokens(encoding: &tokenizers::Encoding) -> Vec<LocatedToken> {
    let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
    tokens.map(|(&id, &(start, end))| LocatedToken { id, bytes: start..end }).collect()
}

/// Refuses a tokenizer whose ids are absurdly large, or too many of whose ids are beyond the model's vocabulary.
fn check_ids(tokenizer: &tokenizers::Tokenizer, vocab_size: Option<u64>) -> Result<(), String> {
    let ids = Vec::from_iter(tokenizer.get_vocab(true).into_values());
    // Tables are indexed by id, so one absurd id would take gigabytes.
    if let Some(id) = ids.iter().find(|&&id| id >= MAX_TOKEN_IDS) {
        return Err(format!("its vocab has the id {id}, and ids must be below {MAX_TOKEN_IDS}"));
    }
    let Some(vocab_size) = vocab_size else { return Ok(()) };
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let beyond = Vec::from_iter(ids.iter().filter(|&&id| u64::from(id) >= vocab_size));
    let num_ordinary = beyond.iter().filter(|&&id| !added.contains_key(id)).count() as u64;
    let max_ordinary = (vocab_size / 100).max(16);
    if num_ordinary > max_ordinary || beyond.len() > MAX_UNKNOWN_IDS {
        return Err(format!("{} ids of its vocab are beyond vocab_size in config.json ({vocab_size})", beyond.len()));
    }
    Ok(())
}

/// The tokens that `tokenizer.json` itself puts before any text.
fn post_processor_prefix(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let probe = tokenizer.encode("a", true)?;
    let added = probe.get_special_tokens_mask().iter().take_while(|&&added| added == 1);
    Ok(probe.get_ids()[..added.count()].to_vec())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::text::test_tokenizers::{BOS, EOS, build, byte_level, sentencepiece};

    #[test]
    fn a_raw_prompt_has_bos_once_if_either_file_asks_for_it() {
        for (json, add_bos_token, expected) in [
            (byte_level(), None, 0),
            (byte_level(), Some(true), 1),
            (sentencepiece(), None, 1),
            (sentencepiece(), Some(true), 1),
            (sentencepiece(), Some(false), 0),
        ] {
            let tokenizer = build(&json, add_bos_token);
            let count = |text| {
                let ids = tokenizer.encode_prompt(text, None).unwrap();
                ids.iter().filter(|&&id| id == BOS).count()
            };
            assert_eq!((count("ab"), count("<s>ab")), (expected, 1));
            assert!(!tokenizer.encode("ab").unwrap().contains(&BOS));
        }
    }

    #[test]
    fn a_limit_keeps_bos_and_the_last_tokens() {
        let tokenizer = build(&byte_level(), Some(true));
        let cut = tokenizer.encode_prompt("vwxyz", Some(3)).unwrap();
        assert_eq!(cut, tokenizer.encode_prompt("yz", None).unwrap());
    }

    #[test]
    fn stored_truncation_and_padding_are_ignored() {
        let mut json = byte_level();
        json["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
        json["padding"] = json!({
            "strategy": {"Fixed": 9}, "direction": "Right", "pad_id": EOS, "pad_type_id": 0,
            "pad_token": "</s>",
        });
        assert_eq!(build(&json, None).encode("vwxyz").unwrap().len(), 5);
    }

    #[test]
    fn a_named_token_is_special_even_if_not_listed_as_added() {
        let mut json = byte_level();
        json["added_tokens"] = json!([]);
        let tokenizer = build(&json, None);
        assert_eq!(tokenizer.encode("</s>").unwrap(), [EOS]);
        assert_eq!(tokenizer.special_id("</s>"), Some(EOS));
        assert_eq!(tokenizer.eos_ids(), [EOS]);
    }
}
