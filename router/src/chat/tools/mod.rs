//! The tool-call syntaxes of the supported models. Each is parsed, written and enforced from one definition.

mod arguments;
mod cursor;
mod deepseek;
mod delimited;
mod detect;
mod dsml;
mod json_object;
mod kimi;
mod syntax;

pub use self::arguments::ArgumentReader;
pub use self::cursor::{Cursor, ScanError, find_marker_or_prefix};
pub use self::deepseek::{DEEPSEEK_V3, DEEPSEEK_V3_1};
pub use self::detect::{SAMPLE_ARGUMENTS, SAMPLE_NAME, detect_syntax};
pub use self::dsml::{DSML_V3_2, DSML_V4};
pub use self::json_object::{HERMES, LLAMA, MISTRAL};
pub use self::kimi::{KIMI_K2, name_in_id, numbered_id};
pub use self::syntax::{ToolSignature, ToolSyntax};

/// Every syntax, in the order in which a template is tested for them. A model with none is prompted to use `HERMES`.
pub static SYNTAXES: [&dyn ToolSyntax; 8] =
    [&DEEPSEEK_V3, &DEEPSEEK_V3_1, &DSML_V3_2, &DSML_V4, &KIMI_K2, &HERMES, &MISTRAL, &LLAMA];
