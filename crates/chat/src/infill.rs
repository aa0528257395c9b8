//! Fill in the middle (FIM): the prompt that asks a model for the text between a prefix and a suffix.

use dewar_formats::ModelMetadata;

use crate::tokenizer::gguf::special_id;
use crate::{Error, Tokenizer};

/// For each token, what GGUF calls it now and did formerly, and how vocabularies spell it.
const TOKENS: [([&str; 2], &str); 6] = [
    (["fim_pre", "prefix"], "<|fim_prefix|> <fim_prefix> <fim-prefix> <｜fim▁begin｜> ▁<PRE> <PRE> <|code_prefix|>"),
    (["fim_suf", "suffix"], "<|fim_suffix|> <fim_suffix> <fim-suffix> <｜fim▁hole｜> ▁<SUF> <SUF> <|code_suffix|>"),
    (["fim_mid", "middle"], "<|fim_middle|> <fim_middle> <fim-middle> <｜fim▁end｜> ▁<MID> <MID> <|code_middle|>"),
    (["fim_pad"; 2], "<|fim_pad|> <fim_pad> <fim-pad> ▁<EOT> <EOT>"),
    (["fim_rep"; 2], "<|repo_name|> <repo_name> <reponame> <|fim_repo|>"),
    (["fim_sep"; 2], "<|file_sep|> <file_sep> <|file_separator|>"),
];

/// A model's FIM tokens.
#[derive(Clone, Copy)]
pub struct Infill {
    marks: [u32; 3],
    padding: Option<u32>,
    repository: Option<u32>,
    file: Option<u32>,
}

/// The text around the place to be filled.
#[derive(Default)]
pub struct Gap<'a> {
    pub prefix: &'a str,
    pub suffix: &'a str,
    /// The names and texts of other files, oldest first. With `Some`, the prompt is laid out as a repository.
    pub files: Option<Vec<(&'a str, &'a str)>>,
}

impl Infill {
    pub(crate) fn find(tokenizer: &Tokenizer, gguf: Option<&ModelMetadata>) -> Option<Self> {
        let [prefix, suffix, middle, padding, repository, file] = TOKENS.map(|(keys, spellings)| {
            let named =
                keys.iter().find_map(|key| special_id(gguf?, key).ok()?).filter(|&id| id < tokenizer.id_limit());
            named.or_else(|| spellings.split(' ').find_map(|spelling| tokenizer.id(spelling)))
        });
        Some(Self { marks: [prefix?, suffix?, middle?], padding, repository, file })
    }

    /// Beside the model's usual ones.
    pub fn end_tokens(self) -> impl Iterator<Item = u32> {
        [self.padding, self.repository, self.file].into_iter().flatten()
    }

    /// With a `room`, what is beyond it is left out: the oldest files, and then what is farthest from the gap. The flag
    /// says whether anything was. A text that is far longer than `most` tokens is refused.
    pub fn prompt(
        self,
        tokenizer: &Tokenizer,
        gap: &Gap,
        most: usize,
        room: Option<usize>,
    ) -> Result<(Vec<u32>, bool), Error> {
        let encode = |text: &str| tokenizer.encode_within(&tokenizer.escape_special(text), false, most);
        let titled = |token: Option<u32>, title: &str| -> Result<Vec<u32>, Error> {
            let Some(token) = token.filter(|_| gap.files.is_some()) else { return Ok(Vec::new()) };
            Ok([vec![token], encode(&format!("{title}\n"))?].concat())
        };
        let file = |&(name, text): &(&str, &str)| {
            Ok([if self.file.is_some() { titled(self.file, name)? } else { encode("\n\n")? }, encode(text)?].concat())
        };
        let mut files = gap.files.iter().flatten().map(file).collect::<Result<Vec<_>, Error>>()?;
        let opening = [tokenizer.encode("", true)?, titled(self.repository, "project")?].concat();
        let (title, mut prefix, mut suffix) = (titled(self.file, "file")?, encode(gap.prefix)?, encode(gap.suffix)?);

        let mut left =
            room.map_or(usize::MAX, |room| room.saturating_sub(opening.len() + title.len() + self.marks.len()));
        let whole = [prefix.len(), suffix.len(), files.len()];
        suffix.truncate((left / 4).max(left.saturating_sub(prefix.len())));
        prefix.drain(..prefix.len().saturating_sub(left - suffix.len()));
        left -= prefix.len() + suffix.len();
        let fitting =
            files.iter().rev().take_while(|file| left.checked_sub(file.len()).map(|rest| left = rest).is_some());
        let dropped = files.len() - fitting.count();
        let kept = files.split_off(dropped);
        let was_cut = whole != [prefix.len(), suffix.len(), kept.len()];
        let [before, between, after] = self.marks.map(|mark| vec![mark]);
        Ok(([opening, kept.concat(), title, before, prefix, between, suffix, after].concat(), was_cut))
    }
}
