//! Which drafters a model gets for speculative decoding.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use dewar_chat::{Chat, Overrides, Tokenizer};
use dewar_engine::draft::{Drafter, Drafting, ForcedText, Neural, PromptLookup};
use dewar_formats::{Checkpoint, Quant};
use dewar_models::Model;
use dewar_models::drafters::{self, Kind, TokenMap};
use dewar_program::{DraftStyle, ShortHead};

use crate::config::{Draft, ModelConfig};
use crate::error::{PlanError, Warning};
use crate::source::ModelSource;

pub struct Drafters {
    draft: Draft,
    attached: Option<Attached>,
}

struct Attached {
    name: String,
    file: Option<PathBuf>,
    is_mtp_head: bool,
    style: DraftStyle,
    short_head: Option<ShortHead>,
}

/// A drafter with weights.
pub struct Candidate {
    pub name: String,
    /// `None` for an MTP head among the model's own tensors.
    source: Option<ModelSource>,
    /// Whether it came with the model. The other kind is named by the configuration or the catalog.
    pub is_mtp_head: bool,
}

/// What to try, in order.
pub fn candidates(
    draft: &Draft,
    model: &ModelSource,
    own: &Checkpoint,
    named: Option<&ModelSource>,
) -> Result<Vec<Candidate>, PlanError> {
    let named =
        named.map(|named| Candidate { name: named.name.clone(), source: Some(named.clone()), is_mtp_head: false });
    let head = if drafters::has_usable_head(own) { Some(None) } else { model.mtp_head(own).map(Some) };
    let head = head.filter(|_| matches!(draft, Draft::Auto | Draft::Mtp));
    if *draft == Draft::Mtp && head.is_none() {
        return Err(PlanError::NoMtpHead { model: model.name.clone() });
    }
    let head =
        head.map(|source| Candidate { name: format!("the MTP head of {}", model.name), source, is_mtp_head: true });
    Ok(named.into_iter().chain(head).collect())
}

impl Drafters {
    pub(super) fn without_weights(draft: &Draft) -> Self {
        Self { draft: draft.clone(), attached: None }
    }

    /// Adds the candidate's passes to the model's program.
    pub(super) fn attach(
        config: &ModelConfig,
        Candidate { name, source, is_mtp_head }: Candidate,
        model: &mut Model,
        own: &Checkpoint,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let (style, draft_model) = attach(model, own, source.as_ref(), config.quant.flatten())?;
        if draft_model.is_some_and(|drafter| drafter.stored_bytes() > own.stored_bytes()) {
            warnings.push(Warning::DrafterIsLarger { drafter: name.clone() });
        }
        let (file, short_head) = (source.map(|source| source.path), model.program.short_head().cloned());
        let attached = Attached { name, file, is_mtp_head, style, short_head };
        Ok(Self { draft: config.draft.clone(), attached: Some(attached) })
    }

    pub(crate) fn attach_again(&self, model: &mut Model, own: &Checkpoint, quant: Option<Quant>) -> Result<()> {
        let source = self.file().map(ModelSource::local);
        self.attached.as_ref().map_or(Ok(()), |_| attach(model, own, source.as_ref(), quant).map(drop))
    }

    /// The path of a drafter that did not come with the model.
    pub fn named_file(&self) -> Option<&Path> {
        self.attached.as_ref().filter(|attached| !attached.is_mtp_head)?.file.as_deref()
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.attached.as_ref()?.file.as_deref()
    }

    pub fn names(&self) -> Vec<String> {
        let lookup = self.has_prompt_lookup().then(|| "lookup".into());
        lookup.into_iter().chain(self.attached.as_ref().map(|attached| attached.name.clone())).collect()
    }

    fn has_prompt_lookup(&self) -> bool {
        !matches!(self.draft, Draft::Off | Draft::Mtp)
    }

    pub(crate) fn drafting(&self) -> Drafting {
        let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
        if self.has_prompt_lookup() {
            drafters.push(Box::<ForcedText>::default());
            drafters.push(Box::<PromptLookup>::default());
        }
        if let Some(Attached { name, style, short_head, .. }) = &self.attached {
            let name = name.clone();
            let warn = move || tracing::warn!("{name} is left out: its logits are not finite, so it may be damaged");
            drafters.push(Box::new(Neural::new(*style, Box::new(warn)).with_short_head(short_head.clone())));
        }
        if self.draft == Draft::Auto { Drafting::new(drafters) } else { Drafting::new(drafters).always() }
    }
}

/// Also returns the drafter's checkpoint if it is a whole model, with a vocabulary of its own.
fn attach(
    model: &mut Model,
    own: &Checkpoint,
    source: Option<&ModelSource>,
    quant: Option<Quant>,
) -> Result<(DraftStyle, Option<Checkpoint>)> {
    let attached = match source {
        None => (drafters::attach_head(model, own, own, quant)?, None),
        Some(source) => attach_file(model, own, source, quant)?,
    };
    if let Some(tokens) = drafters::likely_tokens(model.vocab_size) {
        drafters::attach_short_head(model, tokens);
    }
    Ok(attached)
}

fn attach_file(
    model: &mut Model,
    own: &Checkpoint,
    source: &ModelSource,
    quant: Option<Quant>,
) -> Result<(DraftStyle, Option<Checkpoint>)> {
    let (drafter, file) = (source.open_drafter()?, source.path.display());
    let kind = drafters::kind(&drafter);
    ensure!(
        !source.is_lone_tensors() || kind == Kind::Head,
        "{file} is no MTP head; for another drafter, give its folder"
    );
    if kind != Kind::Model {
        return Ok((drafters::attach(model, own, &drafter, quant)?, None));
    }
    // The templates have no part in it, and may be broken.
    let without_template = Overrides { ignores_template: true, ..Overrides::default() };
    let tokenizer = |checkpoint| Chat::load_with(checkpoint, &without_template).map(|chat| chat.tokenizer);
    let (ours, theirs) = (tokenizer(own)?, tokenizer(&drafter)?);
    let words = |tokenizer: &Tokenizer, size: usize| (0..size as u32).map(|id| tokenizer.bytes(id)).collect::<Vec<_>>();
    let ours = words(&ours, model.vocab_size);
    let style = drafters::attach_model(model, &drafter, quant, |vocab_size| {
        let theirs = words(&theirs, vocab_size);
        (!are_alike(&ours, &theirs)).then(|| TokenMap::new(&ours, &theirs))
    })?;
    Ok((style, Some(drafter)))
}

/// Sizes of one family differ in a few control tokens. One file may name the ids that only pad a vocabulary, and another
/// leave them out.
fn are_alike(ours: &[Vec<u8>], theirs: &[Vec<u8>]) -> bool {
    let differing =
        ours.iter().zip(theirs).filter(|(ours, theirs)| ours != theirs && !ours.is_empty() && !theirs.is_empty());
    ours.len() == theirs.len() && differing.count() <= ours.len() / 1000
}
