//! `/v1/systemone`: typed questions about one state.

use axum::Json;
use serde_json::{Map, Value, json};

use super::{OptionScorer, Question, is_content, softmax, verdicts};
use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Counts, Generation};

const MOST_QUESTIONS: usize = 64;
const MOST_OPTIONS: usize = 255;

#[derive(Clone, Copy)]
enum Kind {
    Noul,
    Choice,
    Score,
}

struct Asked {
    name: String,
    kind: Kind,
    question: Question,
}

impl Asked {
    /// With one option, there is nothing to decide.
    fn needs_model(&self) -> bool {
        self.question.options.len() > 1
    }

    fn answer(&self, probabilities: &[f64]) -> Value {
        let options = &self.question.options;
        let by_label = |values: Vec<Value>| -> Map<_, _> {
            options.iter().map(|option| option["label"].as_str().unwrap_or_default().into()).zip(values).collect()
        };
        let (listed, confidence) =
            (by_label(probabilities.iter().map(|&p| p.into()).collect()), confidence(probabilities));
        match self.kind {
            Kind::Noul => json!({"type": "noul", "noul": probabilities[0]}),
            Kind::Choice => {
                let best = (0..options.len())
                    .fold(0, |best, at| if probabilities[at] > probabilities[best] { at } else { best });
                json!({"type": "choice", "choice": options[best]["label"], "probabilities": listed,
                    "confidence": confidence})
            }
            Kind::Score => json!({
                "type": "score",
                "score": probabilities.iter().enumerate().map(|(level, p)| level as f64 * p).sum::<f64>(),
                "legend": by_label(options.iter().map(|option| option["description"].clone()).collect()),
                "probabilities": listed, "confidence": confidence,
            }),
        }
    }
}

/// One minus the normalized entropy.
fn confidence(probabilities: &[f64]) -> f64 {
    let entropy: f64 = probabilities.iter().filter(|&&p| p > 0.0).map(|p| -p * p.ln()).sum();
    if probabilities.len() == 1 { 1.0 } else { (1.0 - entropy / (probabilities.len() as f64).ln()).max(0.0) }
}

pub async fn system_one(request: ApiRequest) -> Result<Json<Value>> {
    let (model, asked, generations) = request.start(start).await?;
    let verdicts = verdicts(generations).await?;
    let counts = verdicts.iter().fold(Counts::default(), |sum, verdict| sum + verdict.counts);
    let mut logits = verdicts.iter().map(|verdict| &verdict.logits[..]);
    let answer = |asked: &Asked| {
        let logits = asked.needs_model().then(|| logits.next()).flatten().unwrap_or(&[0.0]);
        (asked.name.clone(), asked.answer(&softmax(logits)))
    };
    let answers: Map<_, _> = asked.iter().map(answer).collect();
    let usage = json!({
        "input_tokens": counts.prompt, "output_tokens": 0, "input_tokens_details": {"cached_tokens": counts.cached},
    });
    Ok(Json(json!({"model": model, "answers": answers, "usage": usage})))
}

/// All that is wrong with a request.
#[derive(Default)]
struct Problems(Vec<Value>);

impl Problems {
    fn add<T>(&mut self, place: &[&str], kind: &str, message: &str) -> Option<T> {
        self.0.push(json!({"loc": ([&["body"], place].concat()), "msg": message, "type": kind}));
        None
    }

    fn required<'a>(
        &mut self,
        fields: &Fields<'a>,
        key: &str,
        fits: fn(&Value) -> bool,
        expected: &str,
    ) -> Option<&'a Value> {
        match fields.get(key) {
            None => self.add(&[key], "missing", "is required"),
            Some(value) if !fits(value) => self.add(&[key], "value_error", expected),
            value => value,
        }
    }

    fn question(&mut self, name: &str, value: &Value) -> Option<Asked> {
        if !value.is_object() {
            return self.add(&["questions", name], "model_type", "must be an object");
        }
        let (criteria, criterion) =
            (&value["criteria"], Some(value["instructions"].clone()).filter(|given| !given.is_null()));
        if criterion.as_ref().is_some_and(|given| !is_content(given)) {
            self.add::<()>(
                &["questions", name, "instructions"],
                "value_error",
                "must be a string, object, list or null",
            );
        }
        let (kind, options, expected): (_, Option<Vec<(String, &Value)>>, _) = match value["type"].as_str() {
            Some("noul") => {
                let both = || ["true", "false"].map(|label| (label.into(), &criteria[label])).into();
                (
                    Kind::Noul,
                    (criteria.is_null() || criteria.is_object()).then(both),
                    "an object with `true` and `false`",
                )
            }
            Some("choice") => {
                let listed = criteria.as_object().filter(|listed| listed.len() <= MOST_OPTIONS);
                let options = listed
                    .map(|listed| listed.iter().map(|(label, description)| (label.clone(), description)).collect());
                (Kind::Choice, options, "an object of 1 to 255 options")
            }
            Some("score") => {
                let levels =
                    criteria.as_array().filter(|levels| levels.len() <= MOST_OPTIONS && !levels.contains(&Value::Null));
                let options = levels.map(|levels| {
                    levels.iter().enumerate().map(|(at, description)| (at.to_string(), description)).collect()
                });
                (Kind::Score, options, "a list of 1 to 255 levels")
            }
            _ => return self.add(&["questions", name, "type"], "value_error", "must be noul, choice or score"),
        };
        let fit = |options: &Vec<(_, &Value)>| {
            !options.is_empty()
                && options.iter().all(|(_, description)| description.is_null() || is_content(description))
        };
        let Some(options) = options.filter(fit) else {
            let message = format!("must be {expected}, each a string, object or list");
            return self.add(&["questions", name, "criteria"], "value_error", &message);
        };
        let option = |(label, description): (String, &Value)| {
            json!({
                "label": label, "description": if description.is_null() { json!(label) } else { description.clone() },
            })
        };
        Some(Asked {
            name: name.into(),
            kind,
            question: Question { criterion, options: options.into_iter().map(option).collect() },
        })
    }

    fn check(&mut self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(ApiError::unprocessable(std::mem::take(&mut self.0))) }
    }
}

/// Every question is checked before the first one runs, and then they all run at once.
fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<(String, Vec<Asked>, Vec<Generation>)> {
    let mut problems = Problems::default();
    let state = problems.required(fields, "state", is_content, "must be a string, object or list");
    let is_fair = |value: &Value| value.as_object().is_some_and(|listed| (1..=MOST_QUESTIONS).contains(&listed.len()));
    let listed = problems.required(fields, "questions", is_fair, "must be an object of 1 to 64 questions");
    let listed = listed.and_then(Value::as_object).into_iter().flatten();
    let asked: Vec<_> = listed.filter_map(|(name, value)| problems.question(name, value)).collect();
    problems.check()?;

    let most = asked.iter().map(|asked| asked.question.options.len()).max().unwrap_or(0);
    let scorer = OptionScorer::new(permit, fields, state.unwrap_or(&Value::Null), "slot", most).map_err(|error| {
        let Some(field) = error.field().filter(|&field| field != "state") else { return error };
        ApiError::unprocessable(vec![json!({"loc": ["body", field], "msg": error.message, "type": "value_error"})])
    })?;
    let scored = || asked.iter().filter(|asked| asked.needs_model());
    for crowded in scored().filter(|asked| asked.question.options.len() > scorer.option_labels.len()) {
        let message = format!("this model can tell only {} options apart", scorer.option_labels.len());
        problems.add::<()>(&["questions", &crowded.name, "criteria"], "value_error", &message);
    }
    problems.check()?;
    let requests = scored().map(|asked| Ok(scorer.ask(&asked.question)?.0)).collect::<Result<Vec<_>>>()?;
    let generations = requests.into_iter().map(|request| scorer.start(request)).collect::<Result<_>>()?;
    Ok((permit.service.name.clone(), asked, generations))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those that Splash's formulas give.
    #[test]
    fn answers_follow_from_the_logits() {
        let answer =
            |question, logits: &[f32]| Problems::default().question("q", &question).unwrap().answer(&softmax(logits));
        let near = |found: &Value, expected: f64| assert!((found.as_f64().unwrap() - expected).abs() < 1e-6, "{found}");
        let score = answer(json!({"type": "score", "criteria": ["low", {"a": 1}, "high"]}), &[1.5, -2.25, 0.5]);
        near(&score["score"], 0.545694);
        near(&score["confidence"], 0.400983);
        near(&score["probabilities"]["1"], 0.016902);
        assert_eq!(score["legend"], json!({"0": "low", "1": {"a": 1}, "2": "high"}));
        near(&answer(json!({"type": "noul"}), &[2.0, 0.0])["noul"], 0.880797);
        let tie = answer(json!({"type": "choice", "criteria": {"b": null, "a": "x"}}), &[1.0, 1.0]);
        assert_eq!((&tie["choice"], &tie["confidence"]), (&json!("b"), &json!(0.0)));
    }
}
