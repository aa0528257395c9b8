//! From `--draft` to the drafters that run.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use dewar_chat::{Chat, Overrides};
use dewar_engine::draft::{Drafter, Drafting, Lookup, Neural};
use dewar_formats::{Checkpoint, Quant};
use dewar_models::Model;
use dewar_models::drafters::{self, Kind};
use dewar_program::DraftStyle;

use crate::cli::Draft;
use crate::files::Files;
use crate::terminal::say;

pub struct Drafters {
    draft: Draft,
    attached: Option<Attached>,
}

struct Attached {
    name: String,
    file: Option<PathBuf>,
    is_named: bool,
    style: DraftStyle,
}

/// A drafter with weights.
pub struct Candidate {
    /// For messages.
    pub name: String,
    /// `None` for a head among the model's own tensors.
    files: Option<Files>,
    /// By `--draft` or by the catalog. The other kind is the model's own head.
    pub is_named: bool,
}

/// What to try, in order.
pub fn candidates(draft: &Draft, model: &Files, own: &Checkpoint, named: Option<&Files>) -> Result<Vec<Candidate>> {
    let named = named.map(|files| Candidate { name: files.name.clone(), files: Some(files.clone()), is_named: true });
    let head = if drafters::has_head(own) { Some(None) } else { model.head().map(Some) };
    let head = head.filter(|_| matches!(draft, Draft::Auto | Draft::Mtp));
    let name = &model.name;
    ensure!(
        *draft != Draft::Mtp || head.is_some(),
        "--draft mtp needs an MTP head, and {name} has none; try --draft auto"
    );
    let head = head.map(|files| Candidate { name: format!("the MTP head of {name}"), files, is_named: false });
    Ok(named.into_iter().chain(head).collect())
}

impl Drafters {
    /// Adds the candidate's passes to the model's program.
    pub fn attach(
        draft: &Draft,
        candidate: Option<&Candidate>,
        (model, own): (&mut Model, &Checkpoint),
        quant: Option<Quant>,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let attached = candidate.map(|Candidate { name, files, is_named }| -> Result<_> {
            let style = attach(model, own, files.as_ref(), quant, Some(notes))?;
            let file = files.as_ref().map(|files| files.path.clone());
            Ok(Attached { name: name.clone(), file, is_named: *is_named, style })
        });
        Ok(Self { draft: draft.clone(), attached: attached.transpose()? })
    }

    pub fn attach_again(&self, model: &mut Model, own: &Checkpoint, quant: Option<Quant>) -> Result<()> {
        let files = self.file().map(Files::local);
        self.attached.as_ref().map_or(Ok(()), |_| attach(model, own, files.as_ref(), quant, None).map(drop))
    }

    /// That of a drafter which is no part of the model.
    pub fn named_file(&self) -> Option<&Path> {
        self.attached.as_ref().filter(|attached| attached.is_named)?.file.as_deref()
    }

    pub fn file(&self) -> Option<&Path> {
        self.attached.as_ref()?.file.as_deref()
    }

    pub fn names(&self) -> Vec<String> {
        let lookup = self.looks_up().then(|| "lookup".into());
        lookup.into_iter().chain(self.attached.as_ref().map(|attached| attached.name.clone())).collect()
    }

    fn looks_up(&self) -> bool {
        !matches!(self.draft, Draft::Off | Draft::Mtp)
    }

    pub fn drafting(&self) -> Drafting {
        let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
        if self.looks_up() {
            drafters.push(Box::<Lookup>::default());
        }
        if let Some(Attached { name, style, .. }) = &self.attached {
            let message = format!("warning: {name} is left out: its logits are not finite, so it may be damaged");
            drafters.push(Box::new(Neural::new(*style, Box::new(move || say!("{message}")))));
        }
        if self.draft == Draft::Auto { Drafting::new(drafters) } else { Drafting::new(drafters).always() }
    }
}

/// The vocabularies are compared only the first time, which is when there is a place for `notes`.
fn attach(
    model: &mut Model,
    own: &Checkpoint,
    files: Option<&Files>,
    quant: Option<Quant>,
    notes: Option<&mut Vec<String>>,
) -> Result<DraftStyle> {
    let Some(files) = files else { return Ok(drafters::attach_head(model, own, own, quant)?) };
    let (drafter, file, is_lone) = (files.open_drafter()?, &files.path, files.is_lone_tensors());
    let kind = drafters::kind(&drafter);
    ensure!(!is_lone || kind == Kind::Head, "{} is no MTP head; for another drafter, give its folder", file.display());
    let style = drafters::attach(model, own, &drafter, quant)?;
    if let Some(notes) = notes.filter(|_| kind == Kind::Model) {
        // Their templates have no part in it, and may be broken.
        let without_template = Overrides { ignores_template: true, ..Overrides::default() };
        let tokenizer = |checkpoint| Chat::load_with(checkpoint, &without_template).map(|chat| chat.tokenizer);
        let (ours, theirs) = (tokenizer(own)?, tokenizer(&drafter)?);
        // One file may name the ids that only pad a vocabulary, and another leave them out.
        let differs = |&id: &u32| {
            let (ours, theirs) = (ours.bytes(id), theirs.bytes(id));
            ours != theirs && !ours.is_empty() && !theirs.is_empty()
        };
        let differing = (0..model.vocab_size as u32).filter(differs).count();
        // Sizes of one family differ in a few control tokens.
        ensure!(differing <= model.vocab_size / 1000, "their vocabularies differ in {differing} tokens");
        if drafter.stored_bytes() > own.stored_bytes() {
            notes.push(format!("warning: {} is larger than the model, so drafting with it will be slower", files.name));
        }
    }
    Ok(style)
}
