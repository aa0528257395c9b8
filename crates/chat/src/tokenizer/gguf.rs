//! Rebuilds a model's own tokenizer from GGUF metadata.

use dewar_formats::{ModelMetadata, Result};
use serde_json::{Value, from_value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::Tokenizer;

/// Token types.
pub(super) const UNKNOWN: f64 = 2.0;
pub(super) const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// What the metadata only names. The parts are in `tokenizer.json`'s form.
#[derive(Default)]
struct Recipe {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    /// A word that is in the vocabulary is taken whole.
    ignore_merges: bool,
    adds_start_token: bool,
}

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const HAN_AND_KANA: &str = "[\u{4E00}-\u{9FA5}\u{3040}-\u{30FF}]+";
const ASIAN_SCRIPTS: &str = "[\u{0800}-\u{9FA5}\u{AC00}-\u{D7FF}]+";

/// Llama 3's and Qwen's patterns differ in what a letter is, and in how many digits go together.
fn split_pattern(letters: &str, digits: &str) -> String {
    format!(
        r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"
    )
}

/// A word that ends where its capitals do, and then `ending`.
fn cased_word(ending: &str) -> String {
    let (lead, upper, lower) =
        (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}")
}

fn byte_level_recipe(name: &str) -> Option<Recipe> {
    let bytes =
        |split| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": split});
    let sequence = |first, split| json!({"type": "Sequence", "pretokenizers": [first, bytes(split)]});
    let splits = |patterns: &[&str]| {
        let split =
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        json!({"type": "Sequence", "pretokenizers": patterns.iter().map(split).chain([bytes(false)]).collect::<Value>()})
    };
    let pattern = |letters, digits| splits(&[&split_pattern(letters, digits)]);
    let plain = |pre_tokenizer| Recipe { pre_tokenizer, decoder: bytes(true), ..Recipe::default() };
    let composed = |pre_tokenizer| Recipe { normalizer: json!({"type": "NFC"}), ..plain(pre_tokenizer) };
    Some(match name {
        "gpt-2" | "granite-docling" => plain(bytes(true)),
        "smollm" | "refact" | "starcoder" => {
            plain(sequence(json!({"type": "Digits", "individual_digits": true}), true))
        }
        "llama3" | "llama-v3" | "llama-bpe" | "lfm2" => {
            Recipe { ignore_merges: true, adds_start_token: true, ..plain(pattern(r"\p{L}", "{1,3}")) }
        }
        // llama.cpp merges even words that are in the vocabulary, unlike SmolLM3's publisher.
        "smaug-bpe" | "glm4" | "glm5" => Recipe { ignore_merges: true, ..plain(pattern(r"\p{L}", "{1,3}")) },
        "qwen2" | "deepseek-r1-qwen" => composed(pattern(r"\p{L}", "")),
        "dbrx" => plain(pattern(r"\p{L}", "{1,3}")),
        "laguna" => plain(splits(&[r"\n+", &split_pattern(r"\p{L}", "")])),
        "qwen35" => composed(pattern(r"\p{L}\p{M}", "")),
        // Nemotron-H's files have either name. llama.cpp splits `pixtral` as Llama 3, unlike its publisher.
        "tekken" | "pixtral" => {
            let words = format!(r"{}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}", cased_word(""));
            Recipe { ignore_merges: true, adds_start_token: true, ..plain(splits(&[&words])) }
        }
        // OpenAI's o200k
        "gpt-4o" | "llama4" | "minimax-m2" => {
            let word = cased_word(&format!("{CONTRACTION}?"));
            let words = format!(r"{word}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}");
            Recipe { ignore_merges: name != "minimax-m2", ..plain(splits(&[&words])) }
        }
        "deepseek-v3" | "joyai-llm" => {
            let (marked, word) = (r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+");
            plain(splits(&[
                r"\p{N}{1,3}",
                HAN_AND_KANA,
                &format!(r"{marked}|{word}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"),
            ]))
        }
        "deepseek-coder" => plain(splits(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN_SCRIPTS, r"\p{N}"])),
        "deepseek-llm" => {
            let marks = "\\s?[!-/:-~\u{FF01}-\u{FF0F}\u{FF1A}-\u{FF5E}\u{2018}-\u{201F}\u{3000}-\u{3002}]+";
            plain(splits(&[r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", marks, r"\s+$", ASIAN_SCRIPTS, r"\p{N}"]))
        }
        "flint" => {
            let words = format!(r"{}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}", cased_word(&format!("{CONTRACTION}?")));
            plain(splits(&[r"\p{N}{1,3}", HAN_AND_KANA, &words]))
        }
        _ => return None,
    })
}

fn sentencepiece_recipe(space_prefix: bool) -> Recipe {
    let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let prefixed = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]});
    Recipe { normalizer: if space_prefix { prefixed } else { spaces }, adds_start_token: true, ..Recipe::default() }
}

/// SentencePiece joins whichever two pieces make the token with the best score. This lists those joins in order.
fn merges_by_score(tokens: &[&str], scores: &[f64], vocab: &Vocab) -> Vec<(String, String)> {
    let mut ranked: Vec<_> = tokens.iter().zip(scores).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let halves =
        ranked.into_iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let known = halves.filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right));
    known.map(|(left, right)| (left.into(), right.into())).collect()
}

fn listed_merges(metadata: &ModelMetadata, vocab: &Vocab) -> Result<Vec<(String, String)>> {
    // The library refuses a merge that makes no token, but panics on one that is longer than all of them.
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    let split = |merge: &str| {
        let halves = merge.split_once(' ').filter(|(left, right)| left.len() + right.len() <= longest);
        let (left, right) = halves.ok_or_else(|| metadata.error(format!("the merge {merge:?} makes no token")))?;
        Ok((left.into(), right.into()))
    };
    metadata.required("tokenizer.ggml.merges", ModelMetadata::texts)?.into_iter().map(split).collect()
}

pub fn special_id(metadata: &ModelMetadata, name: &str) -> Result<Option<u32>> {
    Ok(metadata.integer(&format!("tokenizer.ggml.{name}_token_id"))?.and_then(|id| id.try_into().ok()))
}

pub fn build(metadata: &ModelMetadata) -> Result<Tokenizer> {
    let tokens = metadata.required("tokenizer.ggml.tokens", ModelMetadata::texts)?;
    let vocab: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
    let model = metadata.required("tokenizer.ggml.model", ModelMetadata::text)?;
    let (recipe, merges) = match model {
        "gpt2" => {
            let name = match metadata.required("tokenizer.ggml.pre", ModelMetadata::text)? {
                // The converter takes Granite's for Refact's, which cuts digits off first.
                "refact" if vocab.contains_key("<|start_of_role|>") => "gpt-2",
                name => name,
            };
            let unknown =
                || metadata.error(format!("unknown pre-tokenizer `{name}`; guessing would give wrong tokens"));
            (byte_level_recipe(name).ok_or_else(unknown)?, listed_merges(metadata, &vocab)?)
        }
        "llama" => (
            sentencepiece_recipe(metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true)),
            merges_by_score(&tokens, &metadata.required("tokenizer.ggml.scores", ModelMetadata::numbers)?, &vocab),
        ),
        "bert" | "t5" => return super::gguf_encoders::build(metadata, &tokens, model == "bert"),
        "gemma4" => (sentencepiece_recipe(false), listed_merges(metadata, &vocab)?),
        _ => return Err(metadata.error(format!("unknown tokenizer model `{model}`"))),
    };
    let kinds = metadata.numbers("tokenizer.ggml.token_type")?.unwrap_or_default();
    let added = tokens.iter().zip(kinds).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    // The tokens of Phi-3's turns take the white space after them, which GGUF has no key for.
    let is_phi = model == "llama" && metadata.text("general.architecture")? == Some("phi3");
    let strips = |token: &str| is_phi && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
    let added = added
        .map(|(&token, kind)| AddedToken::from(token, kind != USER_DEFINED).normalized(false).rstrip(strips(token)));
    let adds_start_token = metadata.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(recipe.adds_start_token);
    let start_token = special_id(metadata, "bos")?.filter(|_| adds_start_token);
    // An embedding is read at this token. After a prompt, it would only end the text.
    let pooling = format!("{}.pooling_type", metadata.text("general.architecture")?.unwrap_or_default());
    let adds_end_token =
        metadata.integer(&pooling)? == Some(3) && metadata.flag("tokenizer.ggml.add_eos_token")? == Some(true);
    let end_token = special_id(metadata, "eos")?.filter(|_| adds_end_token);

    let assemble = || -> tokenizers::Result<Tokenizer> {
        let bpe = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(recipe.ignore_merges);
        let mut inner = tokenizers::Tokenizer::new(bpe.byte_fallback(model != "gpt2").build()?);
        inner.with_normalizer(from_value::<Option<NormalizerWrapper>>(recipe.normalizer)?)?;
        inner.with_pre_tokenizer(from_value::<Option<PreTokenizerWrapper>>(recipe.pre_tokenizer)?);
        inner.with_decoder(from_value::<Option<DecoderWrapper>>(recipe.decoder)?);
        inner.add_tokens(added)?;
        if start_token.or(end_token).is_some() {
            let pieces = [start_token.map(|_| "start"), Some("$A"), end_token.map(|_| "end")];
            let special = [("start", start_token), ("end", end_token)];
            let special = special.into_iter().filter_map(|(name, id)| Some(SpecialToken::from((name, id?))));
            let mut frame = TemplateProcessing::builder();
            frame.try_single(Vec::from_iter(pieces.into_iter().flatten()))?.special_tokens(Vec::from_iter(special));
            inner.with_post_processor(Some(frame.build()?));
        }
        Tokenizer::new(inner)
    };
    assemble().map_err(|cause| metadata.error(format!("the tokenizer is damaged: {cause}")))
}

#[cfg(test)]
mod tests {
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

    use super::*;

    #[test]
    fn cased_pre_tokenizers_split_at_capitals() {
        let text = "parseHTTPReply isn't 12345 灯台x);\n/a";
        for (name, expected) in [
            ("tekken", "parse|HTTPReply| isn|'t| |1|2|3|4|5| 灯台x|);\n/|a"),
            ("flint", "parse|HTTPReply| isn't| |123|45| |灯台|x|);\n|/a"),
        ] {
            let splitter: PreTokenizerWrapper = from_value(byte_level_recipe(name).unwrap().pre_tokenizer).unwrap();
            let mut pieces = PreTokenizedString::from(text);
            splitter.pre_tokenize(&mut pieces).unwrap();
            let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
            assert_eq!(
                pieces.iter().map(|&(_, (start, end), _)| &text[start..end]).collect::<Vec<_>>().join("|"),
                expected
            );
        }
    }
}
