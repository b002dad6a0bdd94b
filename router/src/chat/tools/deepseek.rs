//! DeepSeek's syntaxes from V2.5 to V3.1.

use super::arguments::bare_arguments;
use super::delimited::Layout;
use super::{Cursor, Head, Miss};

const CALL_BEGIN: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const FENCE: &str = "```";

/// Also V2.5's and R1's.
pub static DEEPSEEK_V3: Layout = Layout {
    first: &[CALL_BEGIN, "function<｜tool▁sep｜>"],
    middle: &["\n```json\n"],
    between: "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    last: "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..DEEPSEEK_V3_1
};

pub static DEEPSEEK_V3_1: Layout = Layout {
    opener: "<｜tool▁calls▁begin｜>",
    first: &[CALL_BEGIN],
    middle: &["<｜tool▁sep｜>"],
    between: "<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
    last: "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    quote: "",
    is_numbered: false,
    head,
    closers: &[FENCE, CALL_END, "<｜tool▁calls▁end｜>"],
};

/// Reads both, since V3.1 sometimes falls back into the older one.
fn head(layout: &Layout, cursor: &mut Cursor) -> Result<Head, Miss> {
    cursor.accept(layout.opener)?;
    cursor.expect(CALL_BEGIN)?;
    let mut name = cursor.name()?;
    cursor.expect("<｜tool▁sep｜>")?;
    if name == "function" && !matches!(cursor.peek()?, '{' | '<') {
        name = cursor.name()?;
    }
    if cursor.accept(FENCE)? {
        cursor.accept("json")?;
    }
    Ok(Head { name: name.into(), is_marked: true, arguments: bare_arguments(cursor)? })
}
