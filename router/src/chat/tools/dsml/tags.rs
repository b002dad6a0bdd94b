//! The tags of DSML, the markup in which DeepSeek-V3.2 and V4 write tool calls.

pub use crate::chat::tools::syntax::MAX_KEY_BYTES;

/// The start of every closing tag, and so the end of a string value.
pub const CLOSING_TAG_START: &str = "</｜DSML｜";
pub const INVOKE: &str = "<｜DSML｜invoke name=\"";
pub const INVOKE_END: &str = "</｜DSML｜invoke>";
pub const PARAMETER: &str = "<｜DSML｜parameter name=\"";
pub const PARAMETER_END: &str = "</｜DSML｜parameter>";
/// The attribute after a parameter's name that says its value is a string without quotes.
pub const AS_STRING: &str = "\" string=\"true";
/// The attribute after a parameter's name that says its value is JSON.
pub const AS_JSON: &str = "\" string=\"false";
pub const TAG_END: &str = "\">";
