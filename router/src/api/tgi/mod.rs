//! TGI's dialect: `/generate`, `/generate_stream` and `POST /`.

mod error;
pub mod generate;
mod request;
mod response;

pub use self::error::TgiError;
pub use self::generate::{describe, generate, generate_stream, root};
