//! Tokenisation, incremental detokenisation and stop strings.

mod added_tokens;
mod detokenizer;
mod infill;
mod length;
mod stop;
#[cfg(test)]
pub mod test_tokenizers;
mod tiktoken;
mod tokenizer;
mod vocabulary;

pub use self::detokenizer::Detokenizer;
pub use self::infill::infill_prompt;
pub use self::stop::StopStrings;
pub use self::tokenizer::{EncodeError, LocatedToken, Tokenizer};
pub use self::vocabulary::Vocabulary;
