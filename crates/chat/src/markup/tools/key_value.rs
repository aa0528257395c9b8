//! `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`: Flint.

use super::{HERMES, Syntax, Tags, ToolFormat};

pub const KEY_VALUE: ToolFormat = ToolFormat {
    name: "key-value",
    is_in: |template| template.contains("<tool_call>") && template.contains("<arg_key>"),
    padding: "",
    syntax: Syntax::Tags(&Tags {
        name: ["", ""],
        key: ["<arg_key>", "</arg_key>"],
        value: ["<arg_value>", "</arg_value>"],
        end: "",
        line_break: "",
    }),
    ..HERMES
};
