//! OpenAI's routes, under `/v1`.

mod answer;
pub mod chat;
pub mod completions;
mod error;
pub mod models;
mod parameters;
pub mod responses;
mod thinking;
mod tool_choice;

pub use self::error::OpenAiError;
pub use self::thinking::{Effort, Thinking};
use super::openapi::Document;

pub fn describe(document: &mut Document) {
    chat::describe(document);
    completions::describe(document);
    responses::describe(document);
    models::describe(document);
}
