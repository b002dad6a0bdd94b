//! `StringReader`, which streams the contents of a Python string literal as those of a JSON string.

use crate::chat::tools::arguments::push_escaped;

/// The quotes of a string, of which the longer must be tried first.
const QUOTES: [&str; 4] = ["'''", "\"\"\"", "'", "\""];

/// The reader of one string, from just after its opening quote.
#[derive(Clone, Copy)]
pub struct StringReader {
    quote: &'static str,
    is_raw: bool,
}

impl StringReader {
    /// Consumes the opening quote at the start of `text`. Returns `None` while it may yet become a triple quote.
    pub fn open(text: &mut &str, is_raw: bool) -> Option<Self> {
        let quote = QUOTES.into_iter().find(|quote| text.starts_with(quote) || quote.starts_with(*text))?;
        *text = text.strip_prefix(quote)?;
        Some(Self { quote, is_raw })
    }

    /// Consumes what it can of `text`. Returns true once it has consumed the closing quote.
    pub fn read(self, text: &mut &str, json: &mut String) -> bool {
        loop {
            if let Some(rest) = text.strip_prefix(self.quote) {
                *text = rest;
                return true;
            }
            if self.quote.starts_with(*text) {
                return false;
            }
            let Some(length) = self.read_character(text, json) else {
                return false;
            };
            *text = &text[length..];
        }
    }

    /// Converts one character or escape sequence, and returns its length. `None` if it is incomplete.
    fn read_character(self, text: &str, json: &mut String) -> Option<usize> {
        let mut characters = text.chars();
        let first = characters.next()?;
        if first != '\\' {
            push_escaped(&text[..first.len_utf8()], json);
            return Some(first.len_utf8());
        }
        let escaped = characters.next()?;
        let sequence = &text[..1 + escaped.len_utf8()];
        match escaped {
            _ if self.is_raw => push_escaped(sequence, json),
            // JSON has these too. Python lacks the last, but a grammar lets the model write any JSON string.
            '\\' | '"' | 'b' | 'f' | 'n' | 'r' | 't' | '/' => *json += sequence,
            '\'' => json.push('\''),
            '\n' => {}
            'a' => *json += r"\u0007",
            'v' => *json += r"\u000b",
            'x' => return read_code_point(text, 2, json),
            'u' => return read_code_point(text, 4, json),
            'U' => return read_code_point(text, 8, json),
            '0'..='7' => return read_octal(text, json),
            // Python keeps the backslash of an unknown escape, as in the regex `\d`.
            _ => push_escaped(sequence, json),
        }
        Some(sequence.len())
    }
}

/// The digits at the start of `text`, at most `max_count`. `None` if more may follow.
fn leading_digits(text: &str, max_count: usize, radix: u32) -> Option<&str> {
    let count = text.chars().take(max_count).take_while(|digit| digit.is_digit(radix)).count();
    (count == max_count || count < text.len()).then(|| &text[..count])
}

/// Converts an escape of a letter and `num_digits` hex digits. With fewer, as in `C:\users`, it stays as it is.
fn read_code_point(text: &str, num_digits: usize, json: &mut String) -> Option<usize> {
    let digits = leading_digits(&text[2..], num_digits, 16)?;
    let sequence = &text[..2 + digits.len()];
    let code = u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() == num_digits);
    match code.and_then(char::from_u32) {
        Some(character) => push_escaped(&character.to_string(), json),
        // This is half of a surrogate pair, which JSON spells in the same way.
        None if code.is_some() && num_digits == 4 => *json += sequence,
        None => push_escaped(sequence, json),
    }
    Some(sequence.len())
}

fn read_octal(text: &str, json: &mut String) -> Option<usize> {
    let digits = leading_digits(&text[1..], 3, 8)?;
    *json += &format!("\\u{:04x}", u32::from_str_radix(digits, 8).ok()?);
    Some(1 + digits.len())
}
