//! `CallId`, the place and form of the id that some models write in a tool call.
//!
//! The parser skips such an id, since a model may repeat one. The dialects give each call a new one.

use super::kimi::name_in_id;
use crate::grammar::Lark;

/// The marker before the id in the syntax of Mistral Small 3.2.
pub const CALL_ID: &str = "[CALL_ID]";
const ID_FIELD: &str = ", \"id\": \"";
/// The only ids that Mistral's templates take.
const SHORT_ID: &str = "/[A-Za-z0-9]{9}/";

/// How a syntax writes a call's id.
#[derive(Clone, Copy)]
pub enum CallId {
    Absent,
    /// A colon and the call's number follow the name.
    Numbered,
    /// `[CALL_ID]` and the id follow the name. The model may leave them out.
    AfterName,
    /// An `id` field follows the arguments. The model may leave it out.
    AfterArguments,
}

impl CallId {
    /// The texts after the name and after the arguments of the answer's call number `index`.
    pub fn write(self, index: usize, id: Option<&str>, name: &str) -> [String; 2] {
        match (self, id) {
            (Self::Numbered, _) => {
                let own = id.filter(|id| name_in_id(id) == name).and_then(|id| id.rsplit_once(':')?.1.parse().ok());
                [format!(":{}", own.unwrap_or(index)), String::new()]
            }
            (Self::AfterName, Some(id)) => [format!("{CALL_ID}{id}"), String::new()],
            (Self::AfterName, None) => [format!("{CALL_ID}{index:09}"), String::new()],
            (Self::AfterArguments, Some(id)) => [String::new(), format!("{ID_FIELD}{id}\"")],
            (Self::AfterArguments | Self::Absent, _) => Default::default(),
        }
    }

    /// The Lark expressions for the two texts of `write`.
    pub fn rule(self, lark: &Lark) -> [String; 2] {
        match self {
            Self::Absent => Default::default(),
            Self::Numbered => ["/:[0-9]{1,5}/".into(), String::new()],
            Self::AfterName => [format!("({} {SHORT_ID})?", lark.markup(CALL_ID)), String::new()],
            Self::AfterArguments => {
                [String::new(), format!("({} {SHORT_ID} {})?", Lark::text(ID_FIELD), Lark::text("\""))]
            }
        }
    }
}
