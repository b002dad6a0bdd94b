//! Random ids for requests, responses and tool calls.

/// Returns `prefix` followed by 24 random hexadecimal digits, which fits every provider's pattern for ids.
pub fn unique_id(prefix: &str) -> String {
    let random_96_bits = fastrand::u128(..) >> 32;
    format!("{prefix}{random_96_bits:024x}")
}

/// The id of an answer's tool call number `index`. `id_stem` is the random part of the answer's own id.
pub fn call_id(prefix: &str, id_stem: &str, index: usize) -> String {
    format!("{prefix}{id_stem}{index}")
}
