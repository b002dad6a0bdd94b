//! Keeps a small request from making a huge prompt.
//!
//! Fuel does not, since one instruction can write any amount: a template may indent deeply nested JSON, or repeat the
//! tools for each message. All that is written must then be tokenised.

use std::io;

/// How many times as long as its input a text may be. Markup and indentation make it two or three times as long.
pub const MAX_GROWTH: usize = 8;
/// Beside that, for the words that a template adds to even the shortest conversation.
const SPARE_BYTES: usize = 64 * 1024;

/// A buffer that refuses to grow out of proportion to its input.
pub struct BoundedText {
    bytes: Vec<u8>,
    limit: usize,
    has_overflowed: bool,
}

impl BoundedText {
    pub fn for_input(bytes: usize) -> Self {
        Self { bytes: Vec::new(), limit: SPARE_BYTES + MAX_GROWTH * bytes, has_overflowed: false }
    }

    /// `None` if a write was refused.
    pub fn finish(self) -> Option<String> {
        (!self.has_overflowed).then(|| String::from_utf8(self.bytes).expect("only whole strings are written"))
    }
}

impl io::Write for BoundedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.has_overflowed |= self.bytes.len() + bytes.len() > self.limit;
        if self.has_overflowed { Err(io::ErrorKind::OutOfMemory.into()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
