//! The options that choose what produces the tokens.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use dewar_runtime::{EngineConfig, SplashConfig, UpstreamConfig};

use super::ModelArgs;
use super::values::{KeyParser, server_url};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum EngineKind {
    /// Dewar's own
    Native,
    /// Splash's, as a child process, on a Mac that has it
    Splash,
    /// vLLM, SGLang or llama.cpp, at --upstream
    Upstream,
}

#[derive(Args)]
#[command(next_help_heading = "Other engines")]
pub struct EngineArgs {
    /// What produces the tokens
    #[arg(long, env = "DEWAR_ENGINE", value_enum, default_value_t = EngineKind::Native)]
    pub engine: EngineKind,
    /// A server that runs the model, such as http://10.0.0.5:8000; repeat it for several
    #[arg(long, env = "DEWAR_UPSTREAM", value_name = "URL", value_delimiter = ',', value_parser = server_url)]
    pub upstream: Vec<String>,
    /// The upstream's key. Prefer the variable: other users can read a command line
    #[arg(long, env = "DEWAR_UPSTREAM_KEY", value_name = "KEY", hide_env_values = true, value_parser = KeyParser)]
    pub upstream_key: Option<String>,
    /// Splash's engine/splash [default: found from SPLASH_HOME, the PATH or the usual folders]
    #[arg(long, env = "DEWAR_SPLASH_BINARY", value_name = "FILE")]
    pub splash_binary: Option<PathBuf>,
    /// A model that Splash has installed, as its folder or a part of its name [default: the last one chosen there]
    #[arg(long, env = "DEWAR_SPLASH_MODEL", value_name = "FOLDER|NAME")]
    pub splash_model: Option<PathBuf>,
    /// One more argument for Splash's engine; an option and its value are two
    #[arg(long, env = "DEWAR_SPLASH_ARG", value_name = "ARGUMENT", allow_hyphen_values = true)]
    pub splash_arg: Vec<OsString>,
    /// Keep Splash off the Neural Engine
    #[arg(long, env = "DEWAR_DISABLE_ANE", value_parser = BoolishValueParser::new())]
    pub disable_ane: bool,
    /// Let no two conversations share what Splash has cached, unless they send one cache_salt
    #[arg(long, env = "DEWAR_SPLASH_CONVERSATION_SALT", value_parser = BoolishValueParser::new())]
    pub splash_conversation_salt: bool,
    /// Let Splash keep conversations on disk, up to --cache-disk
    #[arg(long, env = "DEWAR_SPLASH_PERSISTENT_CACHE", value_parser = BoolishValueParser::new())]
    pub splash_persistent_cache: bool,
}

impl EngineArgs {
    pub fn config(&self, args: &ModelArgs) -> Result<EngineConfig> {
        let is_upstream = self.engine == EngineKind::Upstream;
        ensure!(is_upstream || self.upstream.is_empty(), "--upstream needs --engine upstream");
        ensure!(!is_upstream || !self.upstream.is_empty(), "--engine upstream needs --upstream URL");
        Ok(match self.engine {
            EngineKind::Native => EngineConfig::Native,
            EngineKind::Splash => EngineConfig::Splash(self.splash(args)?),
            EngineKind::Upstream => EngineConfig::Upstream(UpstreamConfig {
                urls: self.upstream.clone(),
                key: self.upstream_key.clone(),
                model: args
                    .model
                    .clone()
                    .context("--engine upstream needs --model, for the tokenizer and the template")?,
            }),
        })
    }

    fn splash(&self, args: &ModelArgs) -> Result<SplashConfig> {
        ensure!(
            args.model.is_none(),
            "--engine splash runs a model that Splash has installed; name it with --splash-model, not --model"
        );
        let quota = || args.disk.cache_disk.context("--splash-persistent-cache needs a --cache-disk other than off");
        Ok(SplashConfig {
            binary: self.splash_binary.clone(),
            model: self.splash_model.clone(),
            arguments: self.splash_arg.clone(),
            disables_ane: self.disable_ane,
            salts_conversations: self.splash_conversation_salt,
            persistent_cache: self.splash_persistent_cache.then(quota).transpose()?,
        })
    }
}
