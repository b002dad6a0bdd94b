//! TGI's own routes.

mod error;
pub mod generate;
mod request;
mod response;

pub use self::error::TgiError;
pub use self::generate::{generate, generate_stream, root};
use super::openapi::Document;

pub fn describe(document: &mut Document) {
    generate::describe(document);
}
