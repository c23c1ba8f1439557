//! Where a model comes from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::hub::Repository;
use crate::text::Vocabulary;
use crate::weights::Weights;

pub enum Origin {
    Seeded,
    Folder(PathBuf),
    Hub(Repository),
}

impl Origin {
    pub fn find(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if model == "seeded" {
            return Ok(Self::Seeded);
        }
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        ensure!(!path.is_file(), "{model:?} is a file: give the model's folder");
        Repository::new(model).map(Self::Hub)
    }

    pub fn config(&self) -> Result<Config> {
        let Some(path) = self.file("config.json")? else { return Ok(Config::seeded()) };
        let text = std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        Config::parse(&text).with_context(|| format!("cannot run the model of {path:?}"))
    }

    pub fn vocabulary(&self, config: &Config) -> Result<Vocabulary> {
        match self.file("tokenizer.json")? {
            Some(path) => Vocabulary::read(&path),
            None => Vocabulary::seeded(config.vocabulary),
        }
    }

    pub fn weights(&self) -> Result<Weights> {
        self.file("model.safetensors")?.map_or(Ok(Weights::Seeded), |path| Weights::read(&path))
    }

    /// `None` for the seeded model, which has no files.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Seeded => Ok(None),
            Self::Folder(folder) => Ok(Some(folder.join(name))),
            Self::Hub(repository) => repository.file(name).map(Some),
        }
    }
}
