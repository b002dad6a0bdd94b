//! Small `tokenizer.json` files of each family, for tests.

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::tokenizer::Tokenizer;
use crate::model_config::ModelConfig;

pub const BOS: u32 = 0;
pub const EOS: u32 = 1;

pub fn build(json: &Value, add_bos_token: Option<bool>) -> Tokenizer {
    let named = [("bos_token", "<s>"), ("eos_token", "</s>")];
    let special_tokens = named.map(|(name, text)| (name.into(), text.into())).into();
    let config = ModelConfig { special_tokens, add_bos_token, ..Default::default() };
    Tokenizer::from_json(&json.to_string(), &config).unwrap()
}

fn bpe(alphabet: impl Iterator<Item = String>, merges: &[[&str; 2]]) -> Value {
    let specials = ["<s>", "</s>"];
    let merged = merges.iter().map(|pair| pair.concat());
    let tokens = specials.map(String::from).into_iter().chain(alphabet).chain(merged);
    let vocab: Map<_, _> = tokens.zip((0..).map(|id: u32| id.into())).collect();
    let added_tokens = specials.map(|text| {
        json!({
            "id": vocab[text], "content": text, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    json!({
        "added_tokens": added_tokens,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true},
    })
}

/// A byte-level BPE, like DeepSeek's and Llama 3's. It adds no BOS itself.
pub fn byte_level() -> Value {
    let mut alphabet = Vec::from_iter(ByteLevel::alphabet());
    alphabet.sort_unstable();
    let merges = [["a", "b"], ["Ġ", "ab"], ["b", "æ"]];
    let mut json = bpe(alphabet.into_iter().map(String::from), &merges);
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json["pre_tokenizer"] = stage.clone();
    json["decoder"] = stage;
    json
}

fn sentencepiece_model() -> Value {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    bpe(bytes.chain(["▁", "a", "b"].map(String::from)), &[["▁", "a"], ["▁", "b"], ["a", "b"]])
}

/// A SentencePiece BPE, like Llama 2's. It adds BOS itself.
pub fn sentencepiece() -> Value {
    let mut json = sentencepiece_model();
    json["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    json["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    let form = json!([
        {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}},
    ]);
    json["post_processor"] = json!({
        "type": "TemplateProcessing", "single": form, "pair": form,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    });
    json
}

/// A SentencePiece BPE as newer converters write it, with a `Metaspace` stage.
pub fn metaspace() -> Value {
    let mut json = sentencepiece_model();
    let stage = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"});
    json["pre_tokenizer"] = stage.clone();
    json["decoder"] = stage;
    json
}
