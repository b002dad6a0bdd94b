//! The markup of each model family that writes an XML-like element for each argument.

use super::ElementMarkup;
use crate::chat::tojson::dumps;
use crate::chat::tools::python::repr;

/// The syntax of Qwen3-Coder, which puts each tag and each value on a line of its own.
pub static QWEN3_CODER: ElementMarkup = ElementMarkup {
    gap_after_text: "\n\n",
    // The model often leaves out `<tool_call>`.
    markers: &["<tool_call>", "<function="],
    before_name: "\n<function=",
    after_name: ">\n",
    before_key: "<parameter=",
    after_key: ">\n",
    after_value: "\n</parameter>\n",
    end_markers: &["</function>", "</tool_call>"],
    line_break: "\n",
    has_cdata: false,
    write_value: |value| if value.is_array() || value.is_object() { dumps(value) } else { repr(value) },
};

/// The syntax of GLM-4.5 and 4.6, which put each element on a line of its own.
pub static GLM_4_5: ElementMarkup = ElementMarkup {
    gap_after_text: "\n",
    after_name: "\n",
    after_key: "</arg_key>\n<arg_value>",
    after_value: "</arg_value>\n",
    line_break: "\n",
    ..GLM_4_7
};

/// The syntax of GLM-4.7 and later, which has no white space.
pub static GLM_4_7: ElementMarkup = ElementMarkup {
    gap_after_text: "",
    markers: &["<tool_call>"],
    before_name: "",
    after_name: "",
    before_key: "<arg_key>",
    after_key: "</arg_key><arg_value>",
    after_value: "</arg_value>",
    end_markers: &["</tool_call>"],
    line_break: "",
    has_cdata: false,
    write_value: dumps,
};

/// The syntax of MiniCPM5.
pub static MINICPM: ElementMarkup = ElementMarkup {
    gap_after_text: "\n",
    markers: &["<function name=\""],
    before_name: "",
    after_name: "\">",
    before_key: "<param name=\"",
    after_key: "\">",
    after_value: "</param>",
    end_markers: &["</function>"],
    line_break: "\n",
    has_cdata: true,
    write_value: repr,
};
