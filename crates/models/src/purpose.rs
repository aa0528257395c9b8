//! What a checkpoint is for. A folder says so in sentence-transformers' files, and a GGUF file by its pooling type.

use std::path::{Component, Path};

use dewar_formats::{Checkpoint, Container, Error, ModelMetadata, Result, read_text};
use dewar_program::{Pooling, Task};
use serde_json::Value;

/// The prompt that Qwen3's rerankers were trained on, with their default instruction.
const YES_OR_NO: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
    the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: \
    Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: \
    {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

#[derive(Default)]
pub struct Purpose {
    /// An embedding's width is left to the family.
    pub task: Task,
    pub pooling: Option<Pooling>,
    /// The longest text that it was tuned for, where that is known.
    pub most_tokens: Option<usize>,
    /// The class that a reranker's score goes through, where these files name it.
    pub activation: Option<String>,
}

/// `settings` have the names of `config.json`.
pub fn read(checkpoint: &Checkpoint, settings: &ModelMetadata) -> Result<Purpose> {
    let mut purpose = match checkpoint.container() {
        Container::Gguf => from_gguf(checkpoint, settings)?,
        Container::Folder => from_folder(checkpoint.path(), settings)?,
    };
    // Nothing but their name tells these from a chat model.
    let is_named = |part: Component| part.as_os_str().to_string_lossy().to_lowercase().contains("qwen3-reranker");
    if purpose.task == Task::Generate && checkpoint.path().components().rev().take(3).any(is_named) {
        purpose.task = Task::YesOrNo { template: YES_OR_NO.into(), is_cut: false };
    }
    Ok(purpose)
}

fn from_gguf(checkpoint: &Checkpoint, settings: &ModelMetadata) -> Result<Purpose> {
    let pooling = match settings.integer("pooling_type")?.unwrap_or(0) {
        0 => return Ok(Purpose::default()),
        1 => Pooling::Mean,
        2 => Pooling::First,
        3 => Pooling::Last,
        4 => {
            let template = checkpoint.settings().text("tokenizer.chat_template.rerank")?.unwrap_or(YES_OR_NO).into();
            return Ok(Purpose { task: Task::YesOrNo { template, is_cut: true }, ..Purpose::default() });
        }
        other => return Err(settings.error(format!("`pooling_type` is {other}, which Dewar does not know"))),
    };
    let task = Task::Embed { width: 0, prefix: String::new(), lowercases: false };
    Ok(Purpose { task, pooling: Some(pooling), ..Purpose::default() })
}

fn from_folder(folder: &Path, settings: &ModelMetadata) -> Result<Purpose> {
    let file = folder.join("modules.json");
    if !file.exists() {
        return Ok(Purpose::default());
    }
    let modules: Vec<Value> = serde_json::from_str(&read_text(&file)?).map_err(|cause| Error::new(&file, cause))?;
    let own = ModelMetadata::read_optional(&folder.join("sentence_bert_config.json"))?;
    let shared = ModelMetadata::read_optional(&folder.join("config_sentence_transformers.json"))?;
    // Newer files leave the length to the tokenizer's, which is 1e30 where there is none.
    let of_tokenizer =
        ModelMetadata::read_optional(&folder.join("tokenizer_config.json"))?.dimension("model_max_length");
    let most_tokens = own.dimension("max_seq_length")?.or(of_tokenizer.unwrap_or(None));
    let activation = shared.text("activation_fn")?.map(Into::into);
    let mut purpose = Purpose { most_tokens, activation, ..Purpose::default() };
    for module in &modules {
        match module["type"].as_str().and_then(|class| class.rsplit('.').next()).unwrap_or_default() {
            "Transformer" | "Normalize" => {}
            "LogitScore" if settings.text("model_type")? == Some("qwen3") => {
                purpose.task = Task::YesOrNo { template: YES_OR_NO.into(), is_cut: false };
            }
            "Pooling" if module["path"] == "1_Pooling" => {
                let config = ModelMetadata::read(&folder.join("1_Pooling/config.json"))?;
                let (prefix, lowercases) = (default_prompt(&shared)?, own.flag("do_lower_case")?.unwrap_or(false));
                if !prefix.is_empty() && config.flag("include_prompt")? == Some(false) {
                    return Err(
                        config.error("Dewar cannot leave a prompt out of the pooling, as `include_prompt` asks")
                    );
                }
                (purpose.task, purpose.pooling) =
                    (Task::Embed { width: 0, prefix, lowercases }, Some(pooling(&config)?));
            }
            other => return Err(Error::new(&file, format!("Dewar does not run the module `{other}`"))),
        }
    }
    Ok(purpose)
}

fn default_prompt(config: &ModelMetadata) -> Result<String> {
    let Some(name) = config.text("default_prompt_name")? else { return Ok(String::new()) };
    Ok(config.required("prompts", ModelMetadata::section)?.required(name, ModelMetadata::text)?.into())
}

fn pooling(config: &ModelMetadata) -> Result<Pooling> {
    // Older files have a flag for each mode.
    let flags = config.unread().into_iter().filter(|(_, is_on)| **is_on == true);
    let mut modes: Vec<String> = flags.filter_map(|(key, _)| Some(key.strip_prefix("pooling_mode_")?.into())).collect();
    match config.get("pooling_mode") {
        Some(Value::String(mode)) => modes = vec![mode.clone()],
        Some(_) => modes = config.required("pooling_mode", ModelMetadata::texts)?.into_iter().map(Into::into).collect(),
        None => {}
    }
    match &*modes.join(" and ") {
        "mean" | "mean_tokens" => Ok(Pooling::Mean),
        "cls" | "cls_token" => Ok(Pooling::First),
        "lasttoken" => Ok(Pooling::Last),
        other => Err(config.error(format!("the pooling is `{other}`, and Dewar has only mean, cls and lasttoken"))),
    }
}
