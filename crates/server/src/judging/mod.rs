//! Picks among fixed answers by reading the logits of their labels. Nothing is generated.

mod judgments;
mod system_one;

use std::time::Duration;

use axum::http::StatusCode;
use dewar_chat::{Conversation, Message, OptionLabel, Prompt, Role, TextStream, dumps};
use dewar_engine::Request;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

pub use judgments::judgments;
pub use system_one::system_one;

use crate::admission::AdmissionPermit;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Counts, Generation};
use crate::json::with;
use crate::options::read_priority;

/// Probabilities move with the wording, so a change to that or to the document needs a new version.
const PROMPT_VERSION: &str = "dewar-options-v1";
const INSTRUCTION: &str = "The user sends a JSON document. Weigh its evidence against its criterion, and decide which \
    one of its options fits best. Your whole reply is the KEY of that option, in capitals.";

struct Question {
    criterion: Option<Value>,
    /// Each option's fields, without its label.
    options: Vec<Value>,
}

/// Scores the options of questions about one state.
struct OptionScorer<'a> {
    permit: AdmissionPermit,
    state: &'a Value,
    /// The prompt's word for an option's label.
    key: &'static str,
    request: Request,
    option_labels: Vec<OptionLabel>,
    /// A prompt with only the state. Its common prefix with a question's prompt is where the state ends.
    bare: Vec<u32>,
}

impl<'a> OptionScorer<'a> {
    /// Finds up to `option_labels` single-token labels.
    fn new(
        permit: &AdmissionPermit,
        fields: &Fields,
        state: &'a Value,
        key: &'static str,
        option_labels: usize,
    ) -> Result<Self> {
        let seconds =
            |value: &Value| Duration::try_from_secs_f64(value.as_f64().filter(|&seconds| seconds > 0.0)?).ok();
        let permit = permit.within(fields.optional("timeout", "a number of seconds above 0", seconds)?);
        let cache_salt = fields.text("cache_salt")?.map(Into::into);
        let request = Request { cache_salt, priority: read_priority(fields)?, ..Request::default() };
        let mut scorer = Self { permit, state, key, request, option_labels: Vec::new(), bare: Vec::new() };
        let bare = scorer.prompt(json!({"evidence": state, "": null}))?;
        let found = scorer.permit.service.chat.option_labels(&bare, option_labels).map_err(ApiError::internal)?;
        (scorer.bare, scorer.option_labels) = (bare.tokens, found);
        Ok(scorer)
    }

    fn prompt(&self, document: Value) -> Result<Prompt<'_>> {
        let service = &self.permit.service;
        let system = Message::new(Role::System, INSTRUCTION.replace("KEY", self.key));
        let conversation = Conversation {
            messages: vec![system, Message::new(Role::User, dumps(&document))],
            ..Conversation::default()
        };
        let prompt = service.chat.direct_prompt(&conversation, self.request.cache_salt.as_deref(), service.context());
        prompt.map_err(|cause| ApiError::unreadable("state", cause, service.context()))
    }

    /// The evidence comes first, so that all questions about it hit the prefix cache.
    fn ask(&self, question: &Question) -> Result<(Request, Prompt<'_>)> {
        let too_few_labels =
            || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "this model has too few one-token labels");
        let option_labels = self
            .option_labels
            .get(..question.options.len())
            .ok_or_else(|| too_few_labels().with_code("scoring_unsupported"))?;
        let mut document = json!({"evidence": self.state});
        if let Some(criterion) = &question.criterion {
            document["criterion"] = criterion.clone();
        }
        let options = option_labels
            .iter()
            .zip(&question.options)
            .map(|(option_label, option)| with(json!({self.key: option_label.label}), option.clone()));
        document["options"] = options.collect();
        let mut prompt = self.prompt(document)?;
        let shared = prompt.tokens.iter().zip(&self.bare).take_while(|(ours, bare)| ours == bare).count();
        // The quote that opens the next key may join that key's token, and no question goes on from another.
        let state_checkpoint = shared.saturating_sub(1);
        let request = Request {
            prompt: std::mem::take(&mut prompt.tokens),
            selected_logits: option_labels.iter().map(|option_label| option_label.token).collect(),
            state_checkpoints: vec![state_checkpoint],
            last_message: Some(state_checkpoint),
            ..self.request.clone()
        };
        self.permit.service.engine.limits().check(&request).map_err(|invalid| ApiError::refused("state", invalid))?;
        Ok((request, prompt))
    }

    fn start(&self, request: Request) -> Result<Generation> {
        Generation::start(&self.permit, request, TextStream::default())
            .map_err(|invalid| ApiError::refused("state", invalid))
    }
}

struct Verdict {
    logits: Vec<f32>,
    counts: Counts,
}

/// Any failure fails them all.
async fn verdicts(generations: Vec<Generation>) -> Result<Vec<Verdict>> {
    let verdict = |mut generation: Generation| async move {
        Ok(Verdict { logits: generation.whole().await?.selected_logits, counts: generation.counts })
    };
    try_join_all(generations.into_iter().map(verdict)).await
}

fn softmax(logits: &[f32]) -> Vec<f64> {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = logits.iter().map(|&logit| (f64::from(logit) - f64::from(top)).exp());
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

fn is_content(value: &Value) -> bool {
    value.is_string() || value.is_object() || value.is_array()
}
