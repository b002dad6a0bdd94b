//! The parts of a response that are the same in every dialect.

pub mod custom_input;
pub mod headers;
pub mod ids;
pub mod sse;
