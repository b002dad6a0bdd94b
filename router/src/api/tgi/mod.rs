//! TGI's own routes.

mod error;
mod generate;
mod platforms;
mod request;
mod response;
mod tokenize;

pub use self::error::TgiError;
pub use self::generate::{generate, generate_stream, root};
pub use self::platforms::{invocations, vertex};
pub use self::tokenize::{chat_tokenize, tokenize};
use super::openapi::Document;

pub fn describe(document: &mut Document) {
    generate::describe(document);
    tokenize::describe(document);
    platforms::describe(document);
}
