//! OpenAI's dialect: chat completions, completions, responses and models, under `/v1`.

pub mod chat;
pub mod completions;
mod error;
pub mod failed_stream;
pub mod models;
mod parameters;
mod responder;
pub mod responses;
mod structured_outputs;
mod token_reports;
mod tool_choice;

pub use self::error::OpenAiError;
use super::common::openapi_builder::Document;

pub fn describe(document: &mut Document) {
    chat::describe(document);
    completions::describe(document);
    responses::describe(document);
    models::describe(document);
}
