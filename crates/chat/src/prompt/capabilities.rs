//! Detects a chat template's capabilities, from its source and by trial renderings.

use serde_json::{Value, json};

use crate::markup::reasoning::THINK;
use crate::markup::tools::GENERIC;
use crate::markup::{Markup, ReasoningFormat, ReplyStart, ToolFormat};
use crate::output::{Parser, Part, Parts};
use crate::template::Template;
use crate::{Effort, Role, Tool};

/// Texts that a trial looks for in what it renders.
const TOOL: &str = "trial_tool";
const CALL_ID: &str = "trial0000";
const TEXT: &str = "Trial text";

pub struct TemplateCapabilities {
    pub markup: Markup,
    pub reasons: bool,
    /// It obeys its reasoning format's variable.
    pub has_switch: bool,
    /// It acts on `/think` and `/no_think` in messages.
    pub has_switch_words: bool,
    pub shows_reasoning: bool,
    /// The variable that it lists tools from. `None` if it has none, or would ask for calls in another format.
    pub tools_variable: Option<&'static str>,
    /// It says how to call a tool only when there is no system message.
    pub forgets_instructions: bool,
    /// It writes a past turn's calls in the tool format, and the text beside them.
    pub shows_calls: bool,
    /// It sets a tool's result apart from what a user says.
    pub shows_results: bool,
    /// It refuses two user messages in a row.
    pub alternates: bool,
    /// It refuses a conversation without a user message.
    pub needs_user: bool,
    /// What it writes after the text of the assistant's turn.
    pub after_reply: String,
    efforts: Vec<(&'static str, Effort)>,
}

/// Without a template, every trial fails.
struct Trials<'a>(Option<&'a Template>);

fn say(role: Role, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn tools() -> Value {
    json!([Tool::new(TOOL, Some("a"), Some(json!({"type": "object", "properties": {"a": {"type": "string"}}})))
        .definition()])
}

fn caller(content: &str) -> Value {
    let call = json!({"id": CALL_ID, "type": "function", "function": {"name": TOOL, "arguments": {"a": "b"}}});
    json!({"role": Role::Assistant, "content": content, "tool_calls": [call]})
}

impl Trials<'_> {
    fn render(&self, messages: &[Value], mut variables: Value) -> Option<String> {
        (variables["messages"], variables["add_generation_prompt"]) = (messages.into(), true.into());
        self.0?.render(&variables).ok()
    }

    fn shows(&self, messages: &[Value], variables: Value, text: &str) -> bool {
        self.render(messages, variables).is_some_and(|rendered| rendered.contains(text))
    }

    /// Some templates end a turn only by starting the next.
    fn after_reply(&self) -> Option<String> {
        let turns = [say(Role::User, "a"), say(Role::Assistant, TEXT), say(Role::User, "a")];
        [&turns[..2], &turns].into_iter().find_map(|messages| {
            let rendered = self.0?.render(&json!({"messages": messages, "add_generation_prompt": false})).ok()?;
            Some(rendered.split_once(TEXT)?.1.to_owned()).filter(|after| !after.trim().is_empty())
        })
    }

    /// A question, an answer with a call, and its result.
    fn round(&self, content: &str, result: Role) -> Option<String> {
        let result = json!({"role": result, "content": "result", "tool_call_id": CALL_ID});
        self.render(&[say(Role::User, "a"), caller(content), result], json!({}))
    }

    /// What a model would have written for that call. `None` if the template drops it.
    fn written_call(&self) -> Option<String> {
        let (asked, whole) = (self.render(&[say(Role::User, "a")], json!({}))?, self.round("", Role::Tool)?);
        let shared = whole.floor_char_boundary(asked.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count());
        // A prompt that opens the reasoning may part from the history inside a tag.
        let start = if shared == asked.len() { shared } else { whole[..shared].rfind('<').unwrap_or(shared) };
        Some(whole[start..].to_owned()).filter(|written| written.contains(TOOL))
    }

    /// The first format that the source speaks of, and that reads the call back if the template writes it.
    fn tool_format(&self, lists_tools: bool) -> &'static ToolFormat {
        let (source, written) = (self.0.map_or("", Template::source), self.written_call());
        let reads = |tools: &'static ToolFormat, written: &str| {
            let (known, mut parts) = ([Tool::new(TOOL, None, None)].into(), Parts::default());
            Parser::new(ReplyStart::Answer, Markup { tools, reasoning: &THINK }, known, 1).push(written, &mut parts);
            parts.0.windows(2).any(|call| call == [Part::Call(TOOL.into()), Part::Arguments(r#"{"a":"b"}"#.into())])
        };
        let fits = |format: &&'static ToolFormat| {
            (format.is_in)(source) && written.as_ref().map_or(lists_tools, |written| reads(format, written))
        };
        ToolFormat::ALL.into_iter().find(fits).unwrap_or(&GENERIC)
    }
}

impl TemplateCapabilities {
    /// `forced` takes the place of the template's own tool format.
    pub fn of(template: Option<&Template>, forced: Option<&'static ToolFormat>) -> Self {
        let (trials, source) = (Trials(template), template.map_or("", Template::source));
        let [system, user] = [Role::System, Role::User].map(|role| say(role, "a"));
        let question = [user.clone()];
        // SmolLM3's first template knows only the second name.
        let lists_from = |name: &&str| trials.shows(&question, json!({*name: tools()}), TOOL);
        let tools_variable = ["tools", "xml_tools"].into_iter().find(lists_from);
        let own = trials.tool_format(tools_variable.is_some());
        let format = forced.unwrap_or(own);
        let is_own = format.name == own.name && !format.is_generic();
        let explains = |messages: &[Value]| trials.shows(messages, json!({"tools": tools()}), format.openers[0]);
        let as_result = trials.round("", Role::Tool).filter(|text| text.contains("result"));

        let reasoning = ReasoningFormat::of(source);
        let switched = |is_on: bool| trials.render(&question, json!({reasoning.unwrap_or(&THINK).switch: is_on}));
        let thoughtful = json!({"role": Role::Assistant, "content": "a", "reasoning_content": TEXT});
        let takes_effort = |&(name, _): &(&str, _)| {
            source.contains("reasoning_effort") && trials.render(&question, json!({"reasoning_effort": name})).is_some()
        };
        Self {
            markup: Markup { tools: format, reasoning: reasoning.unwrap_or(&THINK) },
            reasons: reasoning.is_some(),
            has_switch: switched(true) != switched(false),
            has_switch_words: source.contains("/no_think"),
            shows_reasoning: trials.shows(&[user.clone(), thoughtful], json!({}), TEXT),
            tools_variable: tools_variable.filter(|_| is_own),
            forgets_instructions: explains(&question) && !explains(&[system.clone(), user.clone()]),
            shows_calls: is_own
                && trials.written_call().is_some()
                && trials.round(TEXT, Role::Tool).is_some_and(|text| text.contains(TEXT)),
            shows_results: is_own && as_result.is_some() && as_result != trials.round("", Role::User),
            alternates: trials.render(&[user.clone(), user], json!({})).is_none(),
            needs_user: trials.render(&[system], json!({})).is_none(),
            after_reply: trials.after_reply().unwrap_or_default(),
            efforts: Effort::NAMES.into_iter().filter(takes_effort).collect(),
        }
    }

    /// The least that the template takes and that is enough, or else its most.
    pub fn effort(&self, wanted: Effort) -> Option<&'static str> {
        self.efforts.iter().find(|(_, effort)| *effort >= wanted).or(self.efforts.last()).map(|&(name, _)| name)
    }
}
