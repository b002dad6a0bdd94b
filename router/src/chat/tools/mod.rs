//! The tool-call syntaxes of the supported models. Each is parsed, written and enforced from one definition.

mod arguments;
mod call_id;
mod cursor;
mod deepseek;
mod delimited;
mod detect;
mod dsml;
mod element;
mod functionary;
mod inferred;
mod json_object;
mod kimi;
mod mistral;
mod python;
mod syntax;
mod value_types;

pub use self::arguments::ArgumentReader;
pub use self::cursor::{Cursor, ScanError, find_any_marker_or_prefix};
pub use self::deepseek::{DEEPSEEK_V3, DEEPSEEK_V3_1};
pub use self::detect::{SAMPLE_ARGUMENTS, SAMPLE_NAME, detect_syntax};
pub use self::dsml::{DSML_V3_2, DSML_V4};
pub use self::element::{GLM_4_5, GLM_4_7, MINICPM, QWEN3_CODER};
pub use self::functionary::FUNCTIONARY;
pub use self::json_object::{HERMES, LLAMA, NEMOTRON, XLAM};
pub use self::kimi::{KIMI_K2, name_in_id, numbered_id};
pub use self::mistral::{MISTRAL, MISTRAL_7B, MISTRAL_ARGS, MISTRAL_CALL_ID};
pub use self::python::{PYTHON_TAG, PYTHONIC};
pub use self::syntax::{CallContext, CallHeader, ToolSignature, ToolSyntax};

/// Every syntax, in the order in which a template is tested for them. A model with none is prompted to use `HERMES`.
pub static SYNTAXES: [&dyn ToolSyntax; 19] = [
    &DEEPSEEK_V3,
    &DEEPSEEK_V3_1,
    &DSML_V3_2,
    &DSML_V4,
    &KIMI_K2,
    &QWEN3_CODER,
    &GLM_4_7,
    &GLM_4_5,
    &MINICPM,
    &HERMES,
    &MISTRAL_ARGS,
    &MISTRAL_CALL_ID,
    &MISTRAL,
    &MISTRAL_7B,
    &NEMOTRON,
    &FUNCTIONARY,
    &XLAM,
    &LLAMA,
    &PYTHONIC,
];
