//! Splash as the engine: from the configuration to the child's command line, and to a service.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use dewar_chat::{Chat, SamplingDefaults};
use dewar_engine::ImageConfig;
use dewar_formats::ModelMetadata;
use dewar_server::{DeviceInfo, ModelInfo, Service};
use dewar_splash::{Installed, Launch, Places, Splash, Vocabulary};

use super::{LoadedModel, media};
use crate::config::{ModelConfig, SplashConfig};
use crate::home::Home;
use crate::machine;

/// Splash applies these to every model.
const DEFAULTS: SamplingDefaults = SamplingDefaults {
    temperature: 1.0,
    top_k: 20,
    top_p: 0.95,
    min_p: 0.0,
    repetition_penalty: 1.0,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
};

/// Splash plans its memory itself, within the configuration's bounds.
pub struct SplashPlan {
    pub launch: Launch,
    pub model: Installed,
    pub config: ModelConfig,
    chat: Chat,
    salts_conversations: bool,
}

impl SplashPlan {
    pub(super) fn new(splash: &SplashConfig, config: &ModelConfig, home: &Home) -> Result<Self> {
        let places = Places {
            splash_home: std::env::var_os("SPLASH_HOME").filter(|home| !home.is_empty()).map(Into::into),
            path: std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect(),
            home: dirs::home_dir().unwrap_or_default(),
        };
        let binary = splash.binary.clone().map_or_else(|| places.binary(), Ok).map_err(anyhow::Error::msg)?;
        let binary = binary.canonicalize().with_context(|| format!("--splash-binary {}", binary.display()))?;
        let model = places.model(splash.model.as_deref()).map_err(anyhow::Error::msg)?;
        let metadata = ModelMetadata::read_optional(&model.folder.join("target/config.json"))?;
        let chat = Chat::from_folder(&model.folder.join("tokenizer"), &metadata, &config.template)?;
        let launch = Launch { binary, arguments: arguments(splash, config, &model.folder, home)? };
        Ok(Self { launch, model, config: config.clone(), chat, salts_conversations: splash.salts_conversations })
    }

    /// Splash's version, if its installation says.
    pub fn release(&self) -> Option<String> {
        dewar_splash::release(&self.launch.binary)
    }

    pub(super) fn load(self) -> Result<LoadedModel> {
        let release = self.release().map_or(String::new(), |version| format!(" {version}"));
        let Self { launch, model, config, mut chat, salts_conversations } = self;
        let ModelConfig { max_memory: memory_limit, wants_vision, image_pixels, .. } = config;
        let named = ["<|endoftext|>", "<|im_end|>"].into_iter().filter_map(|text| chat.tokenizer.id(text));
        let vocabulary = Vocabulary {
            size: chat.tokenizer.id_limit() as usize,
            stop_tokens: chat.end_tokens.iter().copied().chain(named).collect(),
        };
        let failed = |why| anyhow!("Splash{release} at {} could not start: {why}", launch.binary.display());
        tracing::info!("Starting Splash{release} with {}", model.name);
        let child = Splash::start(launch.clone(), vocabulary).map_err(failed)?;
        chat.end_tokens.extend(&child.stop_tokens);
        chat.defaults = DEFAULTS;

        let (status, kernels) = (child.status_reader(), format!("Splash{release}, protocol {}", child.protocol));
        let place = format!("Splash{release} with protocol {}", child.protocol);
        let device = move || DeviceInfo {
            engine: "splash",
            device: "splash",
            kernels: Some(kernels.clone()),
            weight_bytes: model.weight_bytes as usize,
            memory_limit: memory_limit.unwrap_or(machine::memory()),
            ane_ffn: status().get("ane_ffn").cloned(),
            ..DeviceInfo::default()
        };
        let image_config = child.image_config.filter(|own| wants_vision && chat.accept_images(own.markup));
        let image_config = image_config.map(|own| own.within(image_pixels.unwrap_or(ImageConfig::USUAL_PIXELS)));
        let mut service = Service::new(model.name, chat, Box::new(child)).with(media(image_config));
        service.salts_conversations = salts_conversations;
        let info = ModelInfo { device: Box::new(device), ..ModelInfo::default() };
        Ok(LoadedModel::new(service, info, place, &config))
    }
}

fn arguments(splash: &SplashConfig, config: &ModelConfig, folder: &Path, home: &Home) -> Result<Vec<OsString>> {
    let or_auto = |number: Option<usize>| number.map_or("auto".into(), |number| number.to_string());
    let (quota, idle_release) = (splash.persistent_cache.unwrap_or(0), config.idle_release);
    let mut all: Vec<OsString> = vec!["serve-native".into(), folder.into()];
    all.extend([or_auto(config.context), or_auto(config.max_memory), quota.to_string()].map(Into::into));
    let mut option = |name: &str, value: OsString| {
        if !splash.arguments.iter().any(|given| given == name) {
            all.extend([name.into(), value]);
        }
    };
    option("--idle-release", idle_release.map_or("off".into(), |after| after.as_secs().max(1).to_string().into()));
    if splash.disables_ane {
        option("--ane", "off".into());
    }
    if splash.persistent_cache.is_some() {
        let own = blake3::hash(folder.as_os_str().as_encoded_bytes()).to_hex();
        option("--persistent-cache", "on".into());
        option("--cache-dir", home.splash_cache()?.join(&own[..16]).into());
    }
    Ok([all, splash.arguments.clone()].concat())
}
