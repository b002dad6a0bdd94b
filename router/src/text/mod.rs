//! From text to token ids, and back a token at a time.

mod detokenizer;
mod infill;
mod length;
mod literal;
mod stop;
#[cfg(test)]
pub mod test_tokenizers;
mod tokenizer;
mod vocabulary;

pub use detokenizer::Detokenizer;
pub use infill::infill_prompt;
pub use stop::StopStrings;
pub use tokenizer::{EncodeError, Span, Tokenizer};
pub use vocabulary::Vocabulary;
