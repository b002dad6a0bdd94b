//! Request parsing: the JSON body, and the fields that several dialects have in common.

pub mod body;
pub mod content;
mod field_error;
mod json_size;
pub mod lenient;
pub mod numbers;
pub mod output_format;
pub mod prompt_edits;
pub mod surrogates;
pub mod thinking;
pub mod tools;
pub mod unsupported_settings;
