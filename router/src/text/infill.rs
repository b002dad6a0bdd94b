//! Prompts that ask for the text between a prefix and a suffix.

use super::tokenizer::Tokenizer;

/// The tokens before the prefix, between the two and after the suffix: DeepSeek's, Qwen's and StarCoder's.
const FAMILIES: [[&str; 3]; 3] = [
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
];

/// `None` if the model has no fill-in-the-middle tokens.
pub fn infill_prompt(tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Option<String> {
    let is_known = |family: &&[&str; 3]| family.iter().all(|marker| tokenizer.marker_id(marker).is_some());
    let [before, between, after] = FAMILIES.iter().find(is_known)?;
    Some(format!("{before}{prefix}{between}{suffix}{after}"))
}
