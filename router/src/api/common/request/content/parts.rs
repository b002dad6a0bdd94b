//! The text that stands for each type of content part in the prompt, in any dialect.
//!
//! The model reads only text, and a client cannot take a part back out of its history. So a part that is not text
//! becomes a note. The notes are those of DeepSeek's `deepseek-recipe` library, which its models are served with.

use super::{Content, ObjectReader};
use crate::api::common::error::{ApiError, required};
use crate::chat::append;

/// The separator of a message's parts.
pub const BLANK_LINE: &str = "\n\n";

const IMAGE_NOTE: &str = "[Unsupported Image]";
const FILE_NOTE: &str = "[Unsupported Document]";

/// A content part, as the model will see it.
enum Part {
    Text(String),
    /// A note in place of something that is not text.
    Note(String),
}

impl Part {
    fn read(mut part: ObjectReader) -> Result<Self, ApiError> {
        Ok(match part.r#type.as_str() {
            "" | "text" | "input_text" | "output_text" | "reasoning_text" => {
                Self::Text(if part.is_null("text") { String::new() } else { part.required("text")? })
            }
            "refusal" => Self::Text(part.required("refusal")?),
            "tool_reference" => Self::Text(part.required("tool_name")?),
            "search_result" => {
                let heading = [part.optional("title")?, part.optional("source")?];
                Self::Text(under_heading(heading, inner_text(part)?))
            }
            "document" => read_document(part)?,
            "image" | "image_url" | "input_image" => Self::Note(IMAGE_NOTE.into()),
            "file" | "input_file" => Self::Note(FILE_NOTE.into()),
            other => match part.peek("text").and_then(|text| text.as_str()) {
                Some(text) => Self::Text(text.into()),
                None => Self::Note(format!("[Unsupported content type: {other:.40}]")),
            },
        })
    }
}

/// Reads Anthropic's `document` block, whose source is text, a list of blocks, or a file such as a PDF.
fn read_document(mut document: ObjectReader) -> Result<Part, ApiError> {
    let mut source = ObjectReader::new(document.required("source")?, document.path_of("source"));
    let text = match source.r#type.as_str() {
        "text" => source.required("data")?,
        "content" => inner_text(source)?,
        _ => {
            let media_type = source.optional("media_type")?.unwrap_or_else(|| String::from("unknown"));
            return Ok(Part::Note(format!("[Unsupported document type: {media_type:.100}]")));
        }
    };
    Ok(Part::Text(under_heading([document.optional("title")?, document.optional("context")?], text)))
}

/// The text of the `content` of a search result or a document. Those cannot nest, which bounds the time to read them.
fn inner_text(mut outer: ObjectReader) -> Result<String, ApiError> {
    let parameter = outer.path_of("content");
    let content: Content = outer.optional("content")?.unwrap_or_default();
    if content.has_any_of(&["document", "search_result"]) {
        return Err(ApiError::invalid(&parameter, "cannot hold a document or a search result"));
    }
    content.into_text(NonText::Note, &parameter)
}

fn under_heading(heading: [Option<String>; 2], text: String) -> String {
    Vec::from_iter(heading.into_iter().flatten().chain([text])).join(BLANK_LINE)
}

/// Appends a paragraph to `text`, after a blank line unless either is empty.
pub fn append_paragraph(text: &mut String, paragraph: &str) {
    append(text, BLANK_LINE, paragraph);
}

/// What to do with a part that is not text.
#[derive(Clone, Copy, PartialEq)]
pub enum NonText {
    Note,
    /// This is for the question that opens a conversation. A refusal there loses no history, and a note would only get
    /// an answer about an image that the model has not seen.
    Refuse,
}

impl NonText {
    /// The rule for each of a conversation's messages, given their roles.
    ///
    /// Nothing is refused in a request that `has_tools`. An agent keeps a refused message in its history, and may join
    /// the user's next one to it.
    pub fn for_roles<'a>(roles: impl IntoIterator<Item = &'a str>, has_tools: bool) -> Vec<Self> {
        let roles = Vec::from_iter(roles);
        let mut rules = vec![Self::Note; roles.len()];
        let is_unanswered = roles.iter().all(|role| matches!(*role, "system" | "developer" | "user"));
        if is_unanswered
            && !has_tools
            && let Some(question) = roles.iter().rposition(|role| *role == "user")
        {
            rules[question] = Self::Refuse;
        }
        rules
    }

    /// Returns a message's content, which only the opening question must have.
    pub fn content(self, given: Option<Content>, parameter: &str) -> Result<Content, ApiError> {
        match self {
            Self::Note => Ok(given.unwrap_or_default()),
            Self::Refuse => required(parameter, given),
        }
    }

    /// Returns a part's text. `parameter` names the content that it is in.
    pub fn read(self, part: ObjectReader, parameter: &str) -> Result<String, ApiError> {
        let r#type = part.r#type.clone();
        match Part::read(part)? {
            Part::Note(_) if self == Self::Refuse => Err(ApiError::invalid(
                parameter,
                format_args!("has a part of type `{type:.40}`: only text is supported"),
            )),
            Part::Text(text) | Part::Note(text) => Ok(text),
        }
    }
}
