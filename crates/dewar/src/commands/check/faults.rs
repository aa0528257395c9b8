//! Signs that a reply is malformed, whatever an earlier one was.

use serde_json::Value;

use super::bundle::Case;

/// A loop repeats at least this often, over at least this many tokens.
const REPEATS: usize = 4;
const LOOP_TOKENS: usize = 32;

pub fn of(case: &Case) -> Vec<String> {
    let text = case.message["content"].as_str().unwrap_or_default();
    let mut faults =
        Vec::from_iter(period(&case.tokens).map(|period| format!("it loops, with a period of {period} tokens")));
    let wants_json = case.request.get("response_format").is_some_and(|format| format["type"] != "text");
    let fenced = text.split("```json").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0));
    let calls = case.message["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
    if (wants_json && calls.is_empty())
        .then_some(text)
        .into_iter()
        .chain(fenced)
        .any(|text| serde_json::from_str::<Value>(text).is_err())
    {
        faults.push("its JSON is broken or cut off".into());
    }
    if text.contains("<tool_call>") || text.contains("<function=") {
        faults.push("it has a tool call that cannot be read".into());
    }
    faults.extend(calls.iter().filter_map(|call| of_call(&call["function"], case.request.get("tools"))));
    faults
}

fn period(tokens: &[u32]) -> Option<usize> {
    (1..=tokens.len() / REPEATS).find(|&period| {
        let repeats: Vec<_> = tokens.iter().zip(&tokens[period..]).map(|(earlier, later)| earlier == later).collect();
        repeats.split(|same| !same).any(|run| run.len() + period >= LOOP_TOKENS.max(REPEATS * period))
    })
}

fn of_call(call: &Value, tools: Option<&Value>) -> Option<String> {
    let (name, mut tools) = (&call["name"], tools.and_then(Value::as_array).into_iter().flatten());
    let Some(tool) = tools.find(|tool| tool["function"]["name"] == *name) else {
        return Some(format!("it calls {name}, which is not among its tools"));
    };
    let Ok(Value::Object(arguments)) = serde_json::from_str(call["arguments"].as_str()?) else {
        return Some(format!("its call to {name} has broken arguments"));
    };
    let mut required = tool["function"]["parameters"]["required"].as_array()?.iter().filter_map(Value::as_str);
    required.find(|key| !arguments.contains_key(*key)).map(|key| format!("its call to {name} lacks {key:?}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn loops_broken_json_and_broken_calls_are_found_and_sound_replies_pass() {
        let cycle =
            |period: u32, len| (100..120).chain((0..period).cycle().take(len)).chain(200..205).collect::<Vec<_>>();
        let periods = [cycle(1, 32), cycle(1, 31), cycle(11, 44), cycle(11, 43)].map(|tokens| period(&tokens));
        assert_eq!(periods, [Some(1), None, Some(11), None]);

        let tools = json!({"tools": [{"function": {"name": "read", "parameters": {"required": ["path"]}}}]});
        let (format, said) = (json!({"response_format": {"type": "json_object"}}), |text| json!({"content": text}));
        let call = |name, arguments| json!({"tool_calls": [{"function": {"name": name, "arguments": arguments}}]});
        for (request, message, fault) in [
            (&format, said(r#"{"a": 1}"#), ""),
            (&format, said(r#"{"a": "#), "JSON is broken"),
            (&tools, said("So:\n```json\n[1,]\n```"), "JSON is broken"),
            (&tools, said("<tool_call>read"), "cannot be read"),
            (&tools, call("read", r#"{"path": "a"}"#), ""),
            (&tools, call("read", r#"{"path": "#), "broken arguments"),
            (&tools, call("read", "{}"), "lacks \"path\""),
            (&tools, call("write", "{}"), "not among its tools"),
        ] {
            let case = json!({"name": "", "request": request, "message": message, "timings": {},
                "prompt_tokens": [], "tokens": [], "logprobs": [], "pieces": []});
            let found = of(&serde_json::from_value(case).unwrap()).concat();
            assert!(found.contains(fault) && found.is_empty() == fault.is_empty(), "{message}: {found}");
        }
    }
}
