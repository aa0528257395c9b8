//! `--engine splash`: from the options to the child's command line, and to a service.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use dewar_chat::{Chat, SamplingDefaults};
use dewar_engine::ImageConfig;
use dewar_formats::ModelMetadata;
use dewar_server::{DeviceInfo, ModelInfo, Service};
use dewar_splash::{Installed, Launch, Places, Splash, Vocabulary};
use indicatif::HumanBytes;

use crate::cli::{EngineArgs, ModelArgs};
use crate::engines::Started;
use crate::terminal::say;
use crate::{download, machine, vision};

/// Splash's own, which it applies to every model.
const DEFAULTS: SamplingDefaults = SamplingDefaults {
    temperature: 1.0,
    top_k: 20,
    top_p: 0.95,
    min_p: 0.0,
    repetition_penalty: 1.0,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
};

pub struct Found {
    launch: Launch,
    model: Installed,
    chat: Chat,
    context: Option<usize>,
    memory_limit: Option<usize>,
    image_pixels: Option<usize>,
}

/// Each model has a folder in it.
pub fn cache_folder() -> Result<PathBuf> {
    Ok(download::home()?.join("splash-cache"))
}

impl Found {
    pub fn new(engine: &EngineArgs, args: &ModelArgs, idle_release: Option<Duration>) -> Result<Self> {
        ensure!(
            args.model.is_none(),
            "--engine splash runs a model that Splash has installed; name it with --splash-model, not --model"
        );
        let places = Places {
            splash_home: std::env::var_os("SPLASH_HOME").filter(|home| !home.is_empty()).map(Into::into),
            path: std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect(),
            home: dirs::home_dir().unwrap_or_default(),
        };
        let binary = engine.splash_binary.clone().map_or_else(|| places.binary(), Ok).map_err(anyhow::Error::msg)?;
        let binary = binary.canonicalize().with_context(|| format!("--splash-binary {}", binary.display()))?;
        let model = places.model(engine.splash_model.as_deref()).map_err(anyhow::Error::msg)?;
        let config = ModelMetadata::read_optional(&model.folder.join("target/config.json"))?;
        let chat = Chat::from_folder(&model.folder.join("tokenizer"), &config, &args.template.overrides())?;
        let launch = Launch { binary, arguments: arguments(engine, args, &model.folder, idle_release)? };
        Ok(Self {
            launch,
            model,
            chat,
            context: args.context,
            memory_limit: args.memory.limit(),
            image_pixels: args.image_pixels(),
        })
    }

    /// What `--check` prints. Splash plans its memory itself, within these bounds.
    pub fn report(&self, out: &mut impl Write) -> io::Result<()> {
        let (Launch { binary, arguments }, Installed { folder, name, weight_bytes, .. }) = (&self.launch, &self.model);
        let release = dewar_splash::release(binary).unwrap_or("of an unknown version".into());
        writeln!(
            out,
            "Engine    Splash {release}, at {}\nModel     {name}, at {}",
            binary.display(),
            folder.display()
        )?;
        let limit =
            self.memory_limit.map_or("what Splash chooses".into(), |bytes| HumanBytes(bytes as u64).to_string());
        let [weights, machine] = [*weight_bytes, machine::memory() as u64].map(HumanBytes);
        writeln!(out, "Memory    weights {weights}, and in all at most {limit}, of this machine's {machine}")?;
        writeln!(
            out,
            "Context   {}",
            self.context.map_or("as much as Splash finds room for".into(), |tokens| format!("{tokens} tokens"))
        )?;
        writeln!(out, "Arguments {arguments:?}")
    }

    pub fn start(self, engine: &EngineArgs) -> Result<Started> {
        let Self { launch, model, mut chat, memory_limit, image_pixels, .. } = self;
        let named = ["<|endoftext|>", "<|im_end|>"].into_iter().filter_map(|text| chat.tokenizer.id(text));
        let vocabulary = Vocabulary {
            size: chat.tokenizer.id_limit() as usize,
            stop_tokens: chat.end_tokens.iter().copied().chain(named).collect(),
        };
        let release = dewar_splash::release(&launch.binary).map_or(String::new(), |version| format!(" {version}"));
        let failed = |why| anyhow!("Splash{release} at {} could not start: {why}", launch.binary.display());
        say!("Starting Splash{release} with {}", model.name);
        let child = Splash::start(launch.clone(), vocabulary).map_err(failed)?;
        chat.end_tokens.extend(&child.stop_tokens);
        chat.defaults = DEFAULTS;

        let (status, kernels) = (child.status_reader(), format!("Splash{release}, protocol {}", child.protocol));
        let place = format!("Splash{release} with protocol {}", child.protocol);
        let whereabouts = move || DeviceInfo {
            engine: "splash",
            device: "splash",
            kernels: Some(kernels.clone()),
            weight_bytes: model.weight_bytes as usize,
            memory_limit: memory_limit.unwrap_or(machine::memory()),
            ane_ffn: status().get("ane_ffn").cloned(),
            ..DeviceInfo::default()
        };
        let image_config =
            child.image_config.filter(|_| chat.tokenizer.has_image_markup()).zip(image_pixels).map(|(own, most)| {
                ImageConfig { least_pixels: own.least_pixels.min(most), most_pixels: own.most_pixels.min(most), ..own }
            });
        let mut service = Service::new(model.name, chat, Box::new(child)).with(vision::media(image_config));
        service.salts_conversations = engine.splash_conversation_salt;
        Ok(Started { service, about: ModelInfo { device: Box::new(whereabouts), ..ModelInfo::default() }, place })
    }
}

fn arguments(
    engine: &EngineArgs,
    args: &ModelArgs,
    folder: &Path,
    idle_release: Option<Duration>,
) -> Result<Vec<OsString>> {
    let or_auto = |number: Option<usize>| number.map_or("auto".into(), |number| number.to_string());
    let quota = match engine.splash_persistent_cache {
        true => args.disk.cache_disk.context("--splash-persistent-cache needs a --cache-disk other than off")?,
        false => 0,
    };
    let mut all: Vec<OsString> = vec!["serve-native".into(), folder.into()];
    all.extend([or_auto(args.context), or_auto(args.memory.limit()), quota.to_string()].map(Into::into));
    let mut option = |name: &str, value: OsString| {
        if !engine.splash_arg.iter().any(|given| given == name) {
            all.extend([name.into(), value]);
        }
    };
    option("--idle-release", idle_release.map_or("off".into(), |after| after.as_secs().max(1).to_string().into()));
    if engine.disable_ane {
        option("--ane", "off".into());
    }
    if engine.splash_persistent_cache {
        let own = blake3::hash(folder.as_os_str().as_encoded_bytes()).to_hex();
        option("--persistent-cache", "on".into());
        option("--cache-dir", cache_folder()?.join(&own[..16]).into());
    }
    Ok([all, engine.splash_arg.clone()].concat())
}
