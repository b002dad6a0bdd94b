//! Converts Moonshot's `tiktoken.model` to a tokenizer of the tokenizers library, which then gives tiktoken's ids.
//!
//! The file lists only the ordinary tokens. The split pattern and the numbering of the special tokens are in the
//! model's Python code, which is never run, so they are stated here.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, Result, SplitDelimiterBehavior, Tokenizer};

use super::vocabulary::byte_level_byte;
use crate::model_config::ModelConfig;

/// The `tokenizer_class` of Kimi-K2 and Moonlight.
const MOONSHOT_CLASS: &str = "TikTokenTokenizer";
/// The number of ids after the ordinary tokens that are special, whether or not the config names them.
const NUM_RESERVED: u32 = 256;
/// Some releases of Moonshot's code reserve two more.
const MAX_RESERVED: u32 = NUM_RESERVED + 2;
/// Finding a token's merges takes time that is quadratic in its length. Real tokens are far shorter.
const MAX_TOKEN_BYTES: usize = 4096;

/// Builds the tokenizer from the text of a `tiktoken.model`.
pub fn convert(ranks: &str, config: &ModelConfig) -> Result<Tokenizer> {
    let is_kimi = config.model_type.as_deref() == Some("kimi_k2");
    if let Some(class) = config.tokenizer_class.as_deref().filter(|&class| class != MOONSHOT_CLASS && !is_kimi) {
        return Err(format!(
            "the file does not say how text is split, which is known for Moonshot's {MOONSHOT_CLASS} and not for \
             the tokenizer_class {class}: add a tokenizer.json"
        )
        .into());
    }
    let vocab = parse_ranks(ranks)?;
    let num_ordinary = u32::try_from(vocab.len())?;
    let merges = merges(&vocab);
    // tiktoken takes a piece that is itself a token as it is, even if no merges lead to it.
    let mut tokenizer = Tokenizer::new(BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()?);

    let split = Split::new(SplitPattern::Regex(split_pattern()), SplitDelimiterBehavior::Isolated, false)?;
    let bytes = ByteLevel::default().add_prefix_space(false).trim_offsets(false).use_regex(false);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![split.into(), bytes.into()])));
    tokenizer.with_decoder(Some(bytes));
    add_special_tokens(&mut tokenizer, num_ordinary, config)?;
    Ok(tokenizer)
}

/// The pattern that cuts text into the pieces which are merged. It is o200k's, but keeps Han characters apart.
fn split_pattern() -> String {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    [
        r"\p{Han}+",
        &format!("{lead}{upper}*{lower}+{contraction}"),
        &format!("{lead}{upper}+{lower}*{contraction}"),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    .join("|")
}

/// Returns each token's rank, which is its id, by the token's spelling in byte-level BPE.
fn parse_ranks(ranks: &str) -> Result<Vocab> {
    if ranks.starts_with("version https://git-lfs") {
        return Err("it is only a Git LFS pointer: fetch it with `git lfs pull`".into());
    }
    let symbols: HashMap<u8, char> =
        ByteLevel::alphabet().into_iter().filter_map(|symbol| Some((byte_level_byte(symbol)?, symbol))).collect();
    let mut vocab = Vocab::default();
    for (number, line) in (1..).zip(ranks.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let (token, rank) =
            parse_line(line).ok_or_else(|| format!("line {number} is not a base64 token and a rank"))?;
        if token.len() > MAX_TOKEN_BYTES {
            return Err(format!("the token on line {number} has over {MAX_TOKEN_BYTES} bytes").into());
        }
        vocab.insert(token.iter().map(|byte| symbols[byte]).collect(), rank);
    }

    let mut sorted = Vec::from_iter(vocab.values().copied());
    sorted.sort_unstable();
    if let Some((expected, _)) = (0..).zip(sorted).find(|(expected, rank)| expected != rank) {
        return Err(format!("a rank is missing or repeated at {expected}").into());
    }
    // The library would silently drop such a byte from a text.
    if let Some(byte) = (0..=u8::MAX).find(|byte| !vocab.contains_key(&symbols[byte].to_string())) {
        return Err(format!("it has no token for the byte {byte:#04x}").into());
    }
    Ok(vocab)
}

fn parse_line(line: &str) -> Option<(Vec<u8>, u32)> {
    let (token, rank) = line.trim().split_once(char::is_whitespace)?;
    Some((BASE64_STANDARD.decode(token).ok()?, rank.trim().parse().ok()?))
}

/// Lists every pair of tokens that together spell another, in the order of that token's rank.
///
/// tiktoken always joins the neighbours that make the token of lowest rank, and BPE with this list does the same.
fn merges(vocab: &Vocab) -> Merges {
    let mut tokens = Vec::from_iter(vocab.keys());
    tokens.sort_by_cached_key(|&token| vocab[token]);
    tokens
        .into_iter()
        .flat_map(|token| token.char_indices().skip(1).map(|(middle, _)| token.split_at(middle)))
        .filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right))
        .map(|(left, right)| (left.into(), right.into()))
        .collect()
}

/// Adds the tokens that follow the ordinary ones. Those that the config does not list get Moonshot's placeholder names.
fn add_special_tokens(tokenizer: &mut Tokenizer, first_id: u32, config: &ModelConfig) -> Result<()> {
    let listed = &config.listed_tokens;
    let Some(&last_listed) = listed.keys().last() else {
        return Err("its special tokens are unknown, as tokenizer_config.json has no added_tokens_decoder".into());
    };
    // Tokens beyond the reserved ids were added one by one, so a gap there means that the file has lost its end.
    let follows = |id: u32| id >= first_id && (id <= first_id + MAX_RESERVED || listed.contains_key(&(id - 1)));
    if let Some(id) = listed.keys().find(|&&id| !follows(id)) {
        return Err(format!(
            "the id {id} in added_tokens_decoder of tokenizer_config.json does not follow its {first_id} tokens: \
             the file is cut short, or belongs to another model"
        )
        .into());
    }
    let ids = first_id..(first_id + NUM_RESERVED).max(last_listed + 1);
    let tokens = Vec::from_iter(ids.clone().map(|id| match listed.get(&id) {
        Some(token) => AddedToken::from(&token.text, token.special).normalized(false),
        None => AddedToken::from(format!("<|reserved_token_{id}|>"), true),
    }));
    tokenizer.add_tokens(tokens.clone())?;
    // The library chooses the ids itself, and gives no new one to a text that it already has.
    if let Some((id, token)) = ids.zip(tokens).find(|(id, token)| tokenizer.token_to_id(&token.content) != Some(*id)) {
        return Err(format!("the added token {id}, {:?}, is empty or repeats another token", token.content).into());
    }
    Ok(())
}
