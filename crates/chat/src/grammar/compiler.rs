//! Compiles a conversation's constraints into an llguidance matcher.

use std::sync::{Arc, OnceLock};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Logger, Matcher, ParserFactory};

use super::flat::COMPILER_STACK;
use super::gbnf;
use super::lark::{Writer, literal};
use super::values::{Values, matching};
use crate::markup::ReplyStart;
use crate::{Chat, Conversation, Error, Format};

/// The vocabulary as llguidance needs it. It takes a while to make, so that waits for the first grammar.
#[derive(Default)]
pub(crate) struct Compiler(OnceLock<Option<ParserFactory>>);

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// So the model may spell fixed text with the tokens that it prefers.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

impl Compiler {
    fn compile(&self, chat: &Chat, grammar: &str, limits: ParserLimits) -> Result<Matcher, String> {
        let factory = self.0.get_or_init(|| {
            let tokenizer = &chat.tokenizer;
            let is_text = |id| !chat.end_tokens.contains(&id) && !tokenizer.is_hidden(id);
            let mut words: Vec<_> = (0..tokenizer.id_limit())
                .map(|id| if is_text(id) { tokenizer.bytes(id) } else { Vec::new() })
                .collect();
            // One token of our own stands for all that end a reply.
            words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
            let info = TokRxInfo::new(words.len() as u32, tokenizer.id_limit());
            let vocabulary: TokEnv = Arc::new(Vocabulary(TokTrie::from(&info, &words)));
            ParserFactory::new_simple(&vocabulary).ok()
        });
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(grammar.into()));
        let (factory, quiet) = (factory.as_ref().ok_or("the vocabulary is not usable")?, Logger::new(0, 0));
        let parser = factory.create_parser_from_init_ext(grammar, quiet, InferenceCapabilities::default(), limits);
        Ok(Matcher::new(Ok(parser.map_err(|cause| cause.to_string())?)))
    }

    fn first_step(&self, chat: &Chat, grammar: &str, limits: ParserLimits) -> Result<(), String> {
        self.compile(chat, grammar, limits)?.compute_mask().map(drop).map_err(|cause| cause.to_string())
    }

    /// Returns the matcher, and the parts of schemas that it does not enforce.
    pub fn matcher(
        chat: &Chat,
        conversation: &Conversation,
        reply_start: ReplyStart,
    ) -> Result<(Matcher, Vec<String>), Error> {
        let build = || chat.compiler.build(chat, conversation, reply_start);
        let builder = std::thread::Builder::new().stack_size(COMPILER_STACK);
        std::thread::scope(|scope| builder.spawn_scoped(scope, build).ok()?.join().ok()).ok_or(Error::Grammar)?
    }

    fn build(
        &self,
        chat: &Chat,
        conversation: &Conversation,
        reply_start: ReplyStart,
    ) -> Result<(Matcher, Vec<String>), Error> {
        let given = self.given(chat, &conversation.format).map_err(Error::Format)?;
        let with = |values| {
            let writer = Writer { conversation, markup: chat.caps.markup, values, given: given.as_deref() };
            self.compile(chat, &writer.grammar(reply_start), for_replies())
        };
        let compiles = |grammar: &str| self.first_step(chat, grammar, ParserLimits::default()).is_ok();
        let values = Values::new(&compiles);
        if let Ok(matcher) = with(Some(&values)) {
            let (mut relaxed, mut seen) = (values.relaxed.take(), std::collections::HashSet::new());
            relaxed.retain(|place| seen.insert(place.clone()));
            return Ok((matcher, relaxed));
        }
        let owners = conversation.callable().map(|tool| tool.name.as_str());
        let owners = matches!(conversation.format, Format::Json(_)).then_some("").into_iter().chain(owners);
        Ok((with(None).map_err(|_| Error::Grammar)?, owners.map(|owner| format!("{owner}#")).collect()))
    }

    /// The rules for a format that is no JSON.
    fn given(&self, chat: &Chat, format: &Format) -> Result<Option<String>, String> {
        let rules = match format {
            Format::Text | Format::Json(_) => return Ok(None),
            // One terminal, since one choice may be the start of another.
            Format::OneOf(texts) => {
                format!("given: GIVEN\nGIVEN: {}", Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | "))
            }
            Format::Pattern(pattern) => format!("given: {}", matching(pattern, "")),
            Format::Gbnf(grammar) => gbnf::to_lark(grammar)?,
        };
        // The rest of the message quotes our translation.
        let brief = |cause: String| {
            let reason = cause.lines().find_map(|line| line.strip_prefix("error: ")).or(cause.lines().next());
            format!("{:.200}", reason.unwrap_or_default())
        };
        self.first_step(chat, &format!("start: given\n{rules}"), for_replies()).map_err(brief)?;
        Ok(Some(rules))
    }
}

/// Well above the default limits, within which each schema's first step has been tried. A grammar that goes a character
/// at a time visits every token's characters for one mask.
fn for_replies() -> ParserLimits {
    let usual = ParserLimits::default();
    ParserLimits {
        max_items_in_row: 8 * usual.max_items_in_row,
        initial_lexer_fuel: 8 * usual.initial_lexer_fuel,
        step_lexer_fuel: 8 * usual.step_lexer_fuel,
        step_max_items: 400 * usual.step_max_items,
        ..usual
    }
}
