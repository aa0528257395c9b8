//! `dewar check`: regression bundles.

mod bundle;
mod difference;
mod faults;
mod prompts;
mod trial;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::args::{CheckAction, CheckArgs};
use crate::ui::stderr::say;
use crate::ui::terminal;
use bundle::{Bundle, Case};
use difference::{Change, Difference};

#[derive(Serialize)]
struct Verdict {
    name: String,
    tokens: usize,
    difference: Option<Difference>,
    faults: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    passed: bool,
    /// `None` for a recording.
    identical: Option<bool>,
    cases: Vec<Verdict>,
    changes: Vec<Change>,
    /// Tokens a second: reading prompts, and decoding.
    speeds: [f64; 2],
    recorded_speeds: Option<[f64; 2]>,
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{} is not UTF-8 text; save it as that", path.display()))?;
    Ok(terminal::as_typed(&text))
}

pub fn check(action: &CheckAction) -> Result<ExitCode> {
    let (args, report) = match action {
        CheckAction::Record { args, prompts, force } => {
            ensure!(*force || !args.file.exists(), "{} is there already; --force writes over it", args.file.display());
            let prompts = prompts.as_deref().map_or_else(|| Ok(prompts::built_in()), prompts::read)?;
            bundle::draft_beside(&args.file)?;
            let bundle = trial::run(&args.model, prompts)?;
            bundle.write(&args.file).with_context(|| format!("cannot write {}", args.file.display()))?;
            (args, Report::new(args, None, &bundle))
        }
        CheckAction::Compare(args) => {
            let old = Bundle::read(&args.file)?;
            let recorded = old.origin.settings.get("model").map_or("another", String::as_str);
            ensure!(
                args.model.model.is_some(),
                "give the --model to compare; this bundle was recorded with {recorded:?}"
            );
            let prompts = old.cases.iter().map(|case| (case.name.clone(), case.request.clone())).collect();
            (args, Report::new(args, Some(&old), &trial::run(&args.model, prompts)?))
        }
    };
    for Verdict { name, faults, .. } in &report.cases {
        faults.iter().for_each(|fault| say!("warning: the reply to {name:?} is malformed: {fault}"));
    }
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.in_words(args) };
    // A reader that has left must not turn a failure into success.
    let _ = writeln!(io::stdout(), "{}", terminal::harmless(&text));
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Report {
    fn new(args: &CheckArgs, old: Option<&Bundle>, new: &Bundle) -> Self {
        let verdict = |(index, case): (usize, &Case)| Verdict {
            name: case.name.clone(),
            tokens: case.tokens.len(),
            difference: old.and_then(|old| Difference::between(&old.cases[index], case)),
            faults: faults::of(case),
        };
        let cases: Vec<_> = new.cases.iter().enumerate().map(verdict).collect();
        let identical = old.map(|_| cases.iter().all(|case| case.difference.is_none()));
        Self {
            passed: identical != Some(false) && !(args.strict && cases.iter().any(|case| !case.faults.is_empty())),
            changes: old.map(|old| Change::between(old, new)).unwrap_or_default(),
            speeds: new.speeds(),
            recorded_speeds: old.map(Bundle::speeds),
            identical,
            cases,
        }
    }

    fn in_words(&self, args: &CheckArgs) -> String {
        let (count, tokens) = (self.cases.len(), self.cases.iter().map(|case| case.tokens).sum::<usize>());
        let differs = |case: &Verdict| Some(format!("Differs   in {:?}: {}", case.name, case.difference.as_ref()?));
        let mut lines: Vec<_> = self.cases.iter().filter_map(differs).collect();
        let outcome = match self.identical {
            None => format!("Recorded  in {}: replies {count}, tokens {tokens}", args.file.display()),
            Some(true) => format!("Identical in all {count} replies: every token and log-probability"),
            Some(false) => {
                format!("Failed    in {} of {count} replies. If that is meant, record a new bundle.", lines.len())
            }
        };
        for Change { part, fact, recorded, now } in &self.changes {
            lines.push(format!("Changed   the {part}: {fact} was {recorded:?}, and is {now:?}"));
        }
        if let Some(first) =
            self.cases.iter().find_map(|case| case.difference.as_ref()).filter(|_| self.changes.is_empty())
        {
            lines.push(match first.kind {
                "prompt" => "Changed   the engine, or the rules of the model's tokenizer".into(),
                _ => "Changed   the engine: this build computes otherwise, unless the hardware is faulty".into(),
            });
        }
        // Replies of one token have no speed.
        let rate = |rate: f64| if rate.is_finite() { format!("{rate:.1} tok/s") } else { "too short to time".into() };
        let rates = |[prompts, replies]: [f64; 2]| format!("prompts {}, replies {}", rate(prompts), rate(replies));
        let earlier = self.recorded_speeds.map_or(String::new(), |speeds| format!("; recorded: {}", rates(speeds)));
        lines.extend([format!("Speeds    {}{earlier}", rates(self.speeds)), outcome]);
        if !self.passed && self.identical != Some(false) {
            lines.push("Failed    under --strict, since a reply is malformed".into());
        }
        lines.join("\n")
    }
}
