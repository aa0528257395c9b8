//! To a model every tool is a function with one name. This keeps what is needed to answer in the kind declared.

use dewar_chat::Tool;
use serde_json::json;

use crate::error::Result;
use crate::fields::Fields;
use crate::reading;

/// The one parameter of a custom tool.
pub const INPUT: &str = "input";

pub struct Declared {
    tool: Tool,
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools(Vec<Declared>);

fn join(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches("__")))
}

/// The name that the model knows, from a call or a tool choice.
pub fn flat_name(fields: &Fields) -> Result<String> {
    Ok(join(fields.text("namespace")?, fields.required("name", Fields::text)?))
}

impl Tools {
    pub fn add(&mut self, fields: &Fields) -> Result<()> {
        fields.objects("tools")?.unwrap_or_default().iter().try_for_each(|tool| self.add_one(tool, None))
    }

    fn add_one(&mut self, fields: &Fields, namespace: Option<&str>) -> Result<()> {
        let (mut tool, is_custom) = match fields.required("type", Fields::text)? {
            "function" => (reading::tool(fields, "parameters")?, false),
            "custom" => (custom(fields)?, true),
            "namespace" if namespace.is_none() => return self.add_namespace(fields),
            "namespace" => return Err(fields.invalid("type", "a namespace cannot hold another")),
            hosted => {
                reading::skip_hosted_tool(hosted);
                return Ok(());
            }
        };
        let name = std::mem::take(&mut tool.name);
        tool.name = join(namespace, &name);
        self.0.push(Declared { tool, name, namespace: namespace.map(Into::into), is_custom });
        Ok(())
    }

    /// Its description goes with its first tool.
    fn add_namespace(&mut self, fields: &Fields) -> Result<()> {
        let (name, first) = (reading::tool_name(fields)?, self.0.len());
        fields.required("tools", Fields::objects)?.iter().try_for_each(|tool| self.add_one(tool, Some(name)))?;
        if let (Some(Declared { tool, .. }), Some(description)) = (self.0.get_mut(first), fields.text("description")?) {
            let own = tool.description.take().unwrap_or_default();
            tool.description = Some(format!("About the {name} tools: {description}\n\n{own}"));
        }
        Ok(())
    }

    pub fn offered(&self) -> Vec<Tool> {
        self.0.iter().map(|declared| declared.tool.clone()).collect()
    }

    pub fn find(&self, flat_name: &str) -> Option<&Declared> {
        self.0.iter().find(|declared| declared.tool.name == flat_name)
    }
}

/// A tool that takes free text. Its grammar is shown to the model.
fn custom(fields: &Fields) -> Result<Tool> {
    let mut description = "The tool's whole input, as plain text.".to_owned();
    if let Some(format) = fields.object("format")?
        && let Some(definition) = format.text("definition")?
    {
        description +=
            &format!(" It must match this {} grammar:\n{definition}", format.text("syntax")?.unwrap_or("lark"));
    }
    let input = json!({"type": "string", "description": description});
    let parameters = json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]});
    Ok(Tool::new(reading::tool_name(fields)?, fields.text("description")?, Some(parameters)))
}
