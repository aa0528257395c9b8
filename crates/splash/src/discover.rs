//! Finds Splash's engine, and the models that Splash has installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dewar_formats::ModelMetadata;

/// Where to look.
pub struct Places {
    pub splash_home: Option<PathBuf>,
    pub path: Vec<PathBuf>,
    pub home: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Installed {
    pub folder: PathBuf,
    pub name: String,
    pub family: String,
    /// Of the model and its drafter.
    pub weight_bytes: u64,
}

const ENGINE: &str = "engine/splash";

impl Places {
    /// The `splash` on the PATH starts a Python server. The engine lies elsewhere in the same installation.
    pub fn binary(&self) -> Result<PathBuf, String> {
        if let Some(home) = &self.splash_home {
            let missing = || format!("SPLASH_HOME is {}, which holds no {ENGINE}", home.display());
            return Some(home.join(ENGINE)).filter(|file| file.is_file()).ok_or_else(missing);
        }
        let launchers = self
            .path
            .iter()
            .filter(|folder| folder.is_absolute())
            .flat_map(|folder| folder.join("splash").canonicalize());
        let roots = launchers.filter_map(|launcher| Some(launcher.parent()?.parent()?.to_owned()));
        let usual = [
            "/opt/homebrew/opt/splash/libexec".into(),
            self.home.join("Applications/Splash"),
            "/Applications/Splash".into(),
            self.home.join("Splash"),
        ];
        let mut files =
            roots.flat_map(|root| [root.clone(), root.join("libexec")]).chain(usual).map(|root| root.join(ENGINE));
        files
            .find(|file| file.is_file())
            .ok_or("Splash was not found; install it, or give its engine as --splash-binary".into())
    }

    fn models_folder(&self) -> PathBuf {
        self.home.join("Library/Application Support/Splash/models")
    }

    /// The one that was chosen last comes first, going by the links that name them.
    pub fn models(&self) -> Vec<Installed> {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let links: Vec<_> = list(self.models_folder()).flat_map(list).filter(|path| path.is_symlink()).collect();
        let chosen = |folder: &Path| -> Option<SystemTime> {
            let own = links.iter().filter(|link| link.canonicalize().is_ok_and(|target| target == folder));
            own.flat_map(|link| link.symlink_metadata().and_then(|metadata| metadata.modified())).max()
        };
        let mut models: Vec<_> =
            list(self.models_folder().join(".resolved")).flat_map(|folder| Installed::read(&folder)).collect();
        models.sort_by_cached_key(|model| (std::cmp::Reverse(chosen(&model.folder)), model.name.clone()));
        models
    }

    /// `wanted` is a folder, Splash's own name for a model, a part of that or of its family, or the start of its id.
    pub fn model(&self, wanted: Option<&Path>) -> Result<Installed, String> {
        if let Some(folder) = wanted
            .into_iter()
            .flat_map(|wanted| [wanted.to_owned(), self.models_folder().join(wanted)])
            .find(|path| path.join("model.json").exists())
        {
            return Installed::read(&folder);
        }
        let (all, text) = (self.models(), wanted.map(|wanted| wanted.to_string_lossy().to_lowercase()));
        let names = |models: &[Installed]| models.iter().map(|model| &*model.name).collect::<Vec<_>>().join(", ");
        let Some(first) = all.first() else {
            let given =
                wanted.map_or(String::new(), |wanted| format!("{} holds no model.json, and ", wanted.display()));
            return Err(format!(
                "{given}Splash has no model in {}; install one with Splash first",
                self.models_folder().display()
            ));
        };
        let Some(text) = text else { return Ok(first.clone()) };
        let matches = |model: &&Installed| {
            let has_id =
                text.len() >= 6 && model.folder.file_name().is_some_and(|id| id.to_string_lossy().starts_with(&text));
            has_id || [&model.name, &model.family].iter().any(|name| name.to_lowercase().contains(&text))
        };
        match &all.iter().filter(matches).cloned().collect::<Vec<_>>()[..] {
            [one] => Ok(one.clone()),
            [] => Err(format!("--splash-model {text} is none of Splash's models: {}", names(&all))),
            several => Err(format!("--splash-model {text} could be any of {}", names(several))),
        }
    }
}

impl Installed {
    fn read(folder: &Path) -> Result<Self, String> {
        let metadata = ModelMetadata::read(&folder.join("model.json")).map_err(|cause| cause.to_string())?;
        if let Some(part) = ["target", "draft", "tokenizer"].into_iter().find(|part| !folder.join(part).is_dir()) {
            return Err(format!("{} has no {part} folder; install the model again with Splash", folder.display()));
        }
        let text =
            |key| metadata.get(key).and_then(|value| value.as_str()).map(|text| text.replace(char::is_control, " "));
        let files = metadata.get("files").and_then(|files| files.as_object()).into_iter().flatten();
        let weights = files.filter(|(name, _)| name.ends_with(".safetensors") || name.ends_with(".gguf"));
        Ok(Self {
            folder: folder.canonicalize().map_err(|cause| format!("{}: {cause}", folder.display()))?,
            name: text("model").or(text("family")).unwrap_or("splash".into()),
            family: text("family").unwrap_or_default(),
            weight_bytes: weights.filter_map(|(_, file)| file["bytes"].as_u64()).fold(0, u64::saturating_add),
        })
    }
}

/// Splash's version, if the engine's installation says it.
pub fn release(binary: &Path) -> Option<String> {
    let metadata = ModelMetadata::read(&binary.parent()?.parent()?.join("release.json")).ok()?;
    metadata.text("version").ok()?.map(Into::into)
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn touch(file: PathBuf, text: &str) -> PathBuf {
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, text)).unwrap();
        file
    }

    #[test]
    fn the_engine_is_found_behind_homebrews_launcher_unless_splash_home_says_otherwise() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        let (launcher, engine) =
            (touch(home.join("Cellar/bin/splash"), ""), touch(home.join("Cellar/libexec/engine/splash"), ""));
        symlink(launcher, home.join("splash")).unwrap();
        let places = Places { splash_home: None, path: vec![home.clone()], home };
        assert_eq!(places.binary(), Ok(engine));
        assert!(
            Places { splash_home: Some("/nowhere".into()), ..places }.binary().unwrap_err().contains("SPLASH_HOME")
        );
    }

    #[test]
    fn a_model_is_found_by_any_of_its_names_and_the_default_is_the_one_last_chosen() {
        let home = tempfile::tempdir().unwrap();
        let places = Places { splash_home: None, path: vec![], home: home.path().into() };
        assert!(places.model(None).unwrap_err().contains("install one"));
        for (id, name) in [("abcdef01", "Org/Qwen-9B"), ("123456ff", "Org/Qwen-27B")] {
            let folder = places.models_folder().join(".resolved").join(id);
            touch(folder.join("model.json"), &format!("\u{FEFF}{{\"family\": \"qwen\", \"model\": \"{name}\"}}\r\n"));
            ["target", "draft", "tokenizer"].iter().for_each(|part| fs::create_dir(folder.join(part)).unwrap());
        }
        fs::create_dir(places.models_folder().join("Org")).unwrap();
        symlink("../.resolved/abcdef01", places.models_folder().join("Org/Nine:4bit")).unwrap();
        let found = |wanted: &str| places.model(Some(Path::new(wanted))).map_or_else(|error| error, |model| model.name);
        assert_eq!(places.model(None).unwrap().name, "Org/Qwen-9B");
        assert_eq!(["27b", "123456", "Org/Nine:4bit"].map(found), ["Org/Qwen-27B", "Org/Qwen-27B", "Org/Qwen-9B"]);
        assert!(found("qwen").contains("could be any of") && found("abcde").contains("is none of"));
    }
}
