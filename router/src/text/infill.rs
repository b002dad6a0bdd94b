//! Fill-in-the-middle (FIM) prompts, which ask for the text between a prefix and a suffix.

use super::tokenizer::Tokenizer;

/// The tokens before the prefix, between the prefix and the suffix, and after the suffix, for DeepSeek, Qwen and
/// StarCoder.
const FIM_TOKENS: [[&str; 3]; 3] = [
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
];

/// Builds the prompt. Returns `None` if the model has no fill-in-the-middle tokens.
pub fn infill_prompt(tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Option<String> {
    let is_known = |family: &&[&str; 3]| family.iter().all(|marker| tokenizer.marker_id(marker).is_some());
    let [before, between, after] = FIM_TOKENS.iter().find(is_known)?;
    Some(format!("{before}{prefix}{between}{suffix}{after}"))
}
