//! The server's state and the request handling that all dialects share. Nothing here imports a dialect.

pub mod answer_parser;
pub mod chat_plan;
pub mod content_blocks;
pub mod error;
pub mod info;
pub mod openapi_builder;
mod overflow;
pub mod request;
pub mod response;
pub mod security;
pub mod server;
pub mod validation_workers;
