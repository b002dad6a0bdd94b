//! Request parsing: the JSON body, and the fields that several dialects have in common.

pub mod body;
pub mod content;
mod json_size;
pub mod output_format;
pub mod thinking;
pub mod tools;
pub mod unsupported_settings;
