//! A limit on a template's output, which keeps a small request from making a huge prompt.
//!
//! MiniJinja's fuel is not enough, since one instruction can write any amount: a template may indent deeply nested
//! JSON, or repeat the tools for each message. All that it writes must then be tokenised.

use std::io;

/// The largest ratio of output to input. Markup and indentation usually make it two or three.
pub const MAX_GROWTH: usize = 8;
/// A fixed allowance for the text that a template adds to even the shortest conversation.
const SPARE_BYTES: usize = 64 * 1024;

/// An output buffer that holds at most `SPARE_BYTES + MAX_GROWTH × input` bytes.
pub struct BoundedText {
    bytes: Vec<u8>,
    limit: usize,
    has_overflowed: bool,
}

impl BoundedText {
    pub fn for_input(bytes: usize) -> Self {
        Self { bytes: Vec::new(), limit: SPARE_BYTES + MAX_GROWTH * bytes, has_overflowed: false }
    }

    /// Returns the text, or `None` if a write went over the limit.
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
