//! Drops the base64 data of images and files from a conversation's body while it arrives, so that the data does not
//! count towards the payload limit.
//!
//! The model sees only a note in place of an image. But an agent sends each screenshot again on every turn, and a
//! refusal for their size would end its conversation for good.

use std::sync::LazyLock;

use regex::bytes::Regex;

/// The most bytes of images and files in one body, which is twice what Anthropic's API takes.
pub const MAX_MEDIA_BYTES: usize = 64_000_000;

/// The text before the data: OpenAI's data URL, or Anthropic's `data` with the signature of a PNG, JPEG, GIF, WebP or
/// PDF file. It cannot match inside a string, where the quotes would be escaped.
static HEAD: LazyLock<Regex> = LazyLock::new(|| {
    let url = r#""(url|image_url|file_data)" ?: ?"data:[a-zA-Z0-9.+;=\\/-]{0,100};base64,"#;
    let signature = r#""data" ?: ?"(iVBORw0K|\\?/9j\\?/|R0lGOD|UklGR|JVBERi)"#;
    Regex::new(&format!("{url}|{signature}")).expect("the pattern is valid")
});
/// Base64 text in a JSON string. PHP escapes a slash, .NET a plus sign and Gson the padding, and MIME breaks lines.
static DATA: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:[A-Za-z0-9+/=]|\\[/rn]|\\u00(?:2[BbFf]|3[Dd]))*").expect("the pattern is valid"));
/// No match of `HEAD` is longer than this, even with an unfinished escape after it.
const MAX_HEAD_BYTES: usize = 200;

/// The state of dropping media from one body.
#[derive(Default)]
pub struct MediaFilter {
    /// The length of the part of the body that has been searched.
    searched: usize,
    dropped: usize,
}

impl MediaFilter {
    /// Drops the data from the part of `body` that has come since the last call. Returns false once there is too much.
    pub fn apply(&mut self, body: &mut Vec<u8>) -> bool {
        // A head stays in the body, so the rest of its data is found by stepping back over it.
        let unsearched = body.split_off(self.searched.saturating_sub(MAX_HEAD_BYTES));
        let mut rest = unsearched.as_slice();
        while let Some(head) = HEAD.find(rest) {
            body.extend_from_slice(&rest[..head.end()]);
            let data_length = DATA.find(&rest[head.end()..]).map_or(0, |data| data.len());
            self.dropped += data_length;
            rest = &rest[head.end() + data_length..];
        }
        body.extend_from_slice(rest);
        self.searched = body.len();
        self.dropped <= MAX_MEDIA_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_data_is_dropped_however_the_body_is_divided() {
        let kept = r#""text": "\"url\": \"data:image/png;base64,AAAA\"", "data": "AAAA", "url": "https://a/b""#;
        let body = |data: &str| {
            format!(r#"{{"image_url":"data:image\/png;base64,{data}", {kept}, "source": {{"data" : "/9j/{data}"}}}}"#)
        };
        let sent = body(&r"ab+/\/9=\u002B\r\n".repeat(40));
        for chunk_length in [1, 2, 7, 200, sent.len()] {
            let (mut filter, mut received) = (MediaFilter::default(), Vec::new());
            for chunk in sent.as_bytes().chunks(chunk_length) {
                received.extend_from_slice(chunk);
                assert!(filter.apply(&mut received));
            }
            assert_eq!(String::from_utf8(received).unwrap(), body(""), "{chunk_length}");
        }
    }
}
