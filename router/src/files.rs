//! Reading the text files of a model, and those that flags name.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// For any file but a tokenizer. The largest published configs have about 2 MB.
pub const MAX_CONFIG_BYTES: u64 = 16_000_000;

/// A file's text without its byte-order mark, or `None` if there is no such file.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<Option<String>> {
    let name = path.display();
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.with_context(|| format!("cannot read {name}"))?,
    };
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= max_bytes, "{name} is over {} MB, the limit for such a file", max_bytes / 1_000_000);
    // It follows a byte-order mark, as in the UTF-16 that Windows PowerShell saves.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{name} is not UTF-8 or UTF-16 text");
    Ok(Some(text.into_owned()))
}

/// The text of the file that `flag` names.
pub fn read_given(flag: &str, path: &Path) -> Result<String> {
    let text = read_text(path, MAX_CONFIG_BYTES).with_context(|| format!("{flag} cannot be used"))?;
    text.with_context(|| format!("{flag} is {}, which does not exist", path.display()))
}
