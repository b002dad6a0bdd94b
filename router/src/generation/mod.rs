//! Text generation: the one path from tokenised prompts to a token stream, which every route shares.
//!
//! A handler calls `Generator::reserve` for a concurrency slot, `Generator::plan` to validate its request, and
//! `Generator::start` to queue it. It gets a `Generation` for each choice, to stream or to collect.

mod defaults;
mod error;
mod generator;
mod options;
mod output;
mod overflow;
mod plan;
mod slot;
mod stream;
mod telemetry;
mod token_filter;

pub use self::defaults::SamplingDefaults;
pub use self::error::Error;
pub use self::generator::Generator;
pub use self::options::{Options, SamplingOptions, StopDetector};
pub use self::output::{FinishReason, GeneratedToken, Output, Summary, sort_likeliest_first};
pub use self::overflow::Overflow;
pub use self::plan::Plan;
pub use self::slot::{RequestLabel, RequestSlot};
pub use self::stream::Generation;
pub use self::token_filter::TokenFilter;
