//! Hugging Face's cache, in the layout that its own libraries use, so that downloads are shared:
//!
//! ```text
//! models--OWNER--NAME/refs/main               the commit in use
//! models--OWNER--NAME/snapshots/COMMIT/FILE   a link to a blob
//! models--OWNER--NAME/blobs/ETAG              a whole file
//! ```

mod client;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use client::Client;

pub struct Repository {
    name: String,
    /// Its folder in the cache.
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(name: &str) -> Result<Self> {
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_plain),
            "{name:?} is neither a folder nor a model's name, such as distilbert/distilgpt2"
        );
        let cache = variable("HF_HUB_CACHE").map(expand).or_else(|| Some(home()?.join("hub")));
        let cache = cache.context("there is no home folder for the cache: set HF_HOME")?;
        let own = format!("models--{}", name.replace('/', "--"));
        Ok(Self {
            name: name.into(),
            folder: cache.join(&own),
            locks: cache.join(".locks").join(own),
        })
    }

    /// The path of a file, which is downloaded unless the cache has it. All files come from the
    /// same commit as the first.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).unwrap_or_default();
        let commit = Some(commit.trim()).filter(|commit| is_plain(commit));
        if let Some(path) = commit.map(|it| self.snapshot(it).join(file)).filter(|it| it.is_file())
        {
            return Ok(path);
        }
        self.fetch(commit, file).with_context(|| {
            format!("cannot get {file} of {:?}, which is not in {:?}", self.name, self.folder)
        })
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn fetch(&self, commit: Option<&str>, file: &str) -> Result<PathBuf> {
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        ensure!(
            !["1", "on", "true", "yes"].contains(&&*offline),
            "HF_HUB_OFFLINE forbids a download"
        );
        let client = Client::new();
        let remote = client.describe(&self.name, commit.unwrap_or("main"), file)?;
        ensure!(
            is_plain(&remote.commit) && is_plain(&remote.etag),
            "the server's commit {:?} or ETag {:?} cannot name a file",
            remote.commit,
            remote.etag
        );
        let (blobs, refs) = (self.folder.join("blobs"), self.folder.join("refs"));
        let snapshot = self.snapshot(commit.unwrap_or(&remote.commit));
        for folder in [&blobs, &refs, &snapshot, &self.locks] {
            fs::create_dir_all(folder).with_context(|| format!("cannot make {folder:?}"))?;
        }
        // Another process may be fetching the same file.
        let lock = File::create(self.locks.join(format!("{}.lock", remote.etag)))?;
        lock.lock()?;

        let (blob, path) = (blobs.join(&remote.etag), snapshot.join(file));
        if !path.is_file() {
            if !blob.metadata().is_ok_and(|blob| Some(blob.len()) == remote.size) {
                // A file gets its name only when it is whole and on the disk.
                let partial = blobs.join(format!("{}.incomplete", remote.etag));
                let downloaded = client.download(&remote, file, File::create(&partial)?);
                downloaded.inspect_err(|_| _ = fs::remove_file(&partial))?;
                fs::rename(partial, &blob)?;
            }
            link(&blob, &remote.etag, &path)?;
        }
        if commit.is_none() {
            fs::write(refs.join("main"), &remote.commit)?;
        }
        Ok(path)
    }
}

/// Puts a blob in a snapshot: as a link, or where there are none, by moving it.
fn link(blob: &Path, etag: &str, path: &Path) -> io::Result<()> {
    // It may be a link whose blob was deleted.
    _ = fs::remove_file(path);
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;
    symlink(PathBuf::from_iter(["..", "..", "blobs", etag]), path)
        .or_else(|_| fs::rename(blob, path))
}

/// Whether `word` is safe as one part of a path or of a URL.
fn is_plain(word: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
}

/// A blank variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn expand(path: String) -> PathBuf {
    match (path.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

fn home() -> Option<PathBuf> {
    let caches = variable("XDG_CACHE_HOME").map(expand);
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(expand).or_else(|| Some(caches?.join("huggingface")))
}
