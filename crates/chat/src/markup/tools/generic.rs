//! The last resort, for a model that knows no tools or whose format Dewar does not: it is asked for JSON in tags.

use super::{HERMES, ToolFormat};

pub const GENERIC: ToolFormat = ToolFormat {
    name: "generic",
    is_in: |_| false,
    // Without a question, a small model mostly repeats its call.
    results: |results| {
        let listed: String = results.iter().map(|result| format!("The result is:\n{result}\n\n")).collect();
        listed + "What does that tell us?"
    },
    ..HERMES
};
