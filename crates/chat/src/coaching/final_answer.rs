//! The function by which a coached model answers. Its calls reach the client as text.

use serde_json::{Map, json};

use crate::{Call, Part, Tool};

const KEY: &str = "answer";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Outside,
    /// With the count of quotes that are still to come.
    BeforeText(u8),
    InText,
    AfterText,
}

#[derive(Clone, Default)]
pub struct FinalAnswer {
    place: Place,
    has_calls: bool,
}

impl FinalAnswer {
    pub const NAME: &str = "final_answer";

    pub fn tool() -> Tool {
        let parameters = json!({"type": "object", "required": [KEY], "properties": {KEY: {"type": "string"}}});
        Tool::new(Self::NAME, Some("Give the user your answer, once all of the request is done."), Some(parameters))
    }

    pub fn call(text: String) -> Call {
        Call { id: Self::NAME.into(), name: Self::NAME.into(), arguments: Map::from_iter([(KEY.into(), text.into())]) }
    }

    /// Nothing that follows an answer counts. Nor does an answer after a call, whose result the model has not seen.
    pub fn has_ended(&self) -> bool {
        self.place == Place::AfterText
    }

    pub fn translate(&mut self, part: Part) -> Option<Part> {
        match (self.place, part) {
            (Place::Outside, Part::Call(name)) if name == Self::NAME => {
                self.place = if self.has_calls { Place::AfterText } else { Place::BeforeText(3) };
                None
            }
            (Place::Outside, part) => {
                self.has_calls |= matches!(part, Part::Call(_));
                Some(part)
            }
            (Place::BeforeText(_) | Place::InText, Part::Arguments(json)) => self.text_in(&json).map(Part::Text),
            _ => None,
        }
    }

    /// The grammar leaves only `{"answer":"` before the text, and the parser never cuts an escape in two.
    fn text_in(&mut self, json: &str) -> Option<String> {
        let (mut text, mut is_escaped) = (String::from('"'), false);
        for letter in json.chars() {
            match self.place {
                Place::BeforeText(1) if letter == '"' => self.place = Place::InText,
                Place::BeforeText(quotes) if letter == '"' => self.place = Place::BeforeText(quotes - 1),
                Place::InText if letter == '"' && !is_escaped => self.place = Place::AfterText,
                Place::InText => text.push(letter),
                _ => {}
            }
            is_escaped = letter == '\\' && !is_escaped;
        }
        serde_json::from_str(&(text + "\"")).ok()
    }
}
