//! OpenAI's routes, under `/v1`.

pub mod chat;
pub mod completions;
mod error;
pub mod models;
mod parameters;
mod responder;
pub mod responses;
mod tool_choice;

pub use self::error::OpenAiError;
use super::openapi::Document;

pub fn describe(document: &mut Document) {
    chat::describe(document);
    completions::describe(document);
    responses::describe(document);
    models::describe(document);
}
