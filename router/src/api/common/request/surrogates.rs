//! Repairs the JSON of clients that cut a string between the two halves of a UTF-16 surrogate pair.
//!
//! JavaScript does so when it shortens a tool's output. The half then stays in the conversation's history, so refusing
//! it would end the conversation.

use std::borrow::Cow;

const REPLACEMENT: &[u8] = br"\ufffd";
const ESCAPE_BYTES: usize = REPLACEMENT.len();

/// Replaces each escape of a lone surrogate with that of U+FFFD.
pub fn replace_lone_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let mut repaired = Cow::Borrowed(json);
    let mut at = 0;
    while at < json.len() {
        if json[at] != b'\\' {
            at += 1;
            continue;
        }
        at += match code_unit(json, at) {
            Some(0xD800..=0xDBFF) if matches!(code_unit(json, at + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) => {
                2 * ESCAPE_BYTES
            }
            Some(0xD800..=0xDFFF) => {
                repaired.to_mut()[at..at + ESCAPE_BYTES].copy_from_slice(REPLACEMENT);
                ESCAPE_BYTES
            }
            // The escaped character is skipped, since it may be a backslash.
            _ => 2,
        };
    }
    repaired
}

/// The code unit of the `\uXXXX` escape that starts at `at`, if there is one.
fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fixed_seed(512))]

        #[test]
        fn a_string_is_read_as_lossy_utf16(
            units in prop::collection::vec(prop::sample::select(vec![0xD83C_u16, 0xDF0A, 0x5C, 0x6D77]), 0..8),
        ) {
            let escape = |&unit: &u16| if unit == 0x5C { r"\\ud800".into() } else { format!(r"\u{unit:04X}") };
            let json = format!("\"{}\"", units.iter().map(escape).collect::<String>());
            let text: String = serde_json::from_slice(&replace_lone_surrogates(json.as_bytes())).unwrap();
            prop_assert_eq!(text, String::from_utf16_lossy(&units).replace('\\', r"\ud800"));
        }
    }
}
