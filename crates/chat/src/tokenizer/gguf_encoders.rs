//! Rebuilds the tokenizers of BERT (WordPiece) and XLM-RoBERTa (Unigram) from GGUF metadata.

use dewar_formats::{ModelMetadata, Result};
use tokenizers::models::bpe::Vocab;
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, Precompiled};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, PreTokenizerWrapper};

use super::Tokenizer;
use super::gguf::{CONTROL, UNKNOWN, special_id};

pub fn build(metadata: &ModelMetadata, tokens: &[&str], is_bert: bool) -> Result<Tokenizer> {
    let kinds = metadata.numbers("tokenizer.ggml.token_type")?.unwrap_or_default();
    let is_special = |index: usize| kinds.get(index).is_some_and(|kind| [UNKNOWN, CONTROL].contains(kind));
    let id = |names: [&str; 2], default| -> Result<_> {
        Ok(special_id(metadata, names[0])?.or(special_id(metadata, names[1])?).unwrap_or(default))
    };
    let [start, end, unknown] = if is_bert { [101, 102, 100] } else { [0, 2, 3] };
    // The format spells `seperator` so.
    let (start, end) = (id(["cls", "bos"], start)?, id(["seperator", "eos"], end)?);
    let unknown = special_id(metadata, "unknown")?.unwrap_or(unknown) as usize;
    let flag = |key: &str| metadata.flag(&format!("tokenizer.ggml.{key}"));
    let (lowercases, strips_accents) =
        (flag("normalizer.lowercase")?.unwrap_or(true), flag("normalizer.strip_accents")?);
    let (adds_space, joins_spaces) = (flag("add_space_prefix")?.unwrap_or(true), flag("remove_extra_whitespaces")?);
    let scores = metadata.numbers("tokenizer.ggml.scores")?.unwrap_or_default();
    let character_map = metadata.numbers("tokenizer.ggml.precompiled_charsmap")?;

    let assemble = || -> tokenizers::Result<Tokenizer> {
        let mut inner;
        if is_bert {
            // The converter marks the pieces that begin a word, where WordPiece marks those that go on with one.
            let piece = |(index, token): (usize, &&str)| match token.strip_prefix('▁') {
                _ if is_special(index) => (*token).to_owned(),
                Some(first) => first.to_owned(),
                None => format!("##{token}"),
            };
            let vocab: Vocab = tokens.iter().enumerate().map(piece).zip(0..).collect();
            let unknown = (*tokens.get(unknown).ok_or("it has no unknown token")?).into();
            inner = tokenizers::Tokenizer::new(WordPiece::builder().vocab(vocab).unk_token(unknown).build()?);
            inner.with_normalizer(Some(BertNormalizer::new(true, true, strips_accents, lowercases)))?;
            inner.with_pre_tokenizer(Some(BertPreTokenizer));
        } else {
            let vocab = tokens.iter().map(|&token| token.to_owned()).zip(scores).collect();
            inner = tokenizers::Tokenizer::new(Unigram::from(vocab, Some(unknown), false)?);
            let bytes = character_map.map(|map| Vec::from_iter(map.into_iter().map(|byte| byte as i32 as u8)));
            inner.with_normalizer(bytes.map(|bytes| Precompiled::from(&bytes)).transpose()?)?;
            let spaces =
                Metaspace::new('▁', if adds_space { PrependScheme::Always } else { PrependScheme::Never }, true);
            let words = (joins_spaces == Some(true)).then_some(PreTokenizerWrapper::from(WhitespaceSplit));
            inner.with_pre_tokenizer(Some(Sequence::new(words.into_iter().chain([spaces.into()]).collect())));
        }
        let special = tokens.iter().enumerate().filter(|(index, _)| is_special(*index));
        inner.add_tokens(special.map(|(_, &token)| AddedToken::from(token, true)))?;
        let pair = if is_bert { "start $A end $B:1 end:1" } else { "start $A end end $B end" };
        let mut frame = TemplateProcessing::builder();
        frame.try_single("start $A end")?.try_pair(pair)?.special_tokens(vec![("start", start), ("end", end)]);
        inner.with_post_processor(Some(frame.build()?));
        Tokenizer::new(inner)
    };
    assemble().map_err(|cause| metadata.error(format!("the tokenizer is damaged: {cause}")))
}
