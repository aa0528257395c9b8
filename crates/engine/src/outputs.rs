//! A step's rows of logits. On a GPU they stay there, and only their shortlists come, until a row is needed whole.

use dewar_program::{Executor, Shortlist, Shortlister, Step, StepError};

pub(crate) enum Outputs<'a> {
    Whole(Vec<&'a [f32]>),
    Shortlisted(Vec<Shortlist>, &'a mut dyn Shortlister),
}

impl<'a> Outputs<'a> {
    /// Runs the model or one of its passes. With `shortlisted`, that many leading values of a row are logits for which
    /// a shortlist will mostly do.
    pub fn of(
        executor: &'a mut dyn Executor,
        pass: Option<usize>,
        step: Step,
        shortlisted: Option<usize>,
    ) -> Result<Self, StepError> {
        if let Some(vocab_size) = shortlisted.filter(|_| executor.shortlister().is_some()) {
            let shortlister = executor.shortlister().expect("it was found above");
            return Ok(Self::Shortlisted(shortlister.run_shortlisted(pass, step, vocab_size)?, shortlister));
        }
        let logits = match pass {
            Some(pass) => executor.run_pass(pass, step)?,
            None => executor.run(step)?,
        };
        Ok(Self::Whole(logits.rows().collect()))
    }

    pub fn shortlist(&self, row: usize) -> Option<&Shortlist> {
        if let Self::Shortlisted(shortlists, _) = self { Some(&shortlists[row]) } else { None }
    }

    pub fn whole(&mut self, row: usize) -> Result<&[f32], StepError> {
        match self {
            Self::Whole(rows) => Ok(rows[row]),
            Self::Shortlisted(_, shortlister) => shortlister.whole_row(row),
        }
    }
}
