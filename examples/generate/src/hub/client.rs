//! The two requests that a download from Hugging Face takes.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{home, variable};

const PATIENCE: Duration = Duration::from_secs(60);
const MOST_RENAMES: usize = 5;

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// A file on the server.
pub struct Remote {
    url: String,
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

impl Client {
    pub fn new() -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        #[cfg(any(target_os = "macos", windows))]
        let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
        // It fails only if this has been done before.
        #[cfg(not(any(target_os = "macos", windows)))]
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let saved = || Some(fs::read_to_string(home()?.join("token")).ok()?.trim().to_owned());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(saved).filter(|token| !token.is_empty()),
        }
    }

    pub fn describe(&self, model: &str, revision: &str, file: &str) -> Result<Remote> {
        let mut url = format!("{}/{model}/resolve/{revision}/{file}", self.endpoint);
        for _ in 0..MOST_RENAMES {
            // A large file is a redirect to a store, and only the redirect tells its commit.
            let request = self.agent.head(&url).config().max_redirects(0);
            let response = self.send(request.timeout_global(Some(PATIENCE)).build())?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            let etag = header("x-linked-etag").or(header("etag"));
            let length = header("content-length").filter(|_| response.status().is_success());
            match (header("x-repo-commit"), etag, header("location")) {
                (Some(commit), Some(etag), _) => {
                    return Ok(Remote {
                        url,
                        commit: commit.into(),
                        etag: etag.trim_start_matches("W/").trim_matches('"').into(),
                        size: header("x-linked-size").or(length).and_then(|size| size.parse().ok()),
                    });
                }
                // The model has a new name, as `gpt2` has.
                (.., Some(path)) if path.starts_with('/') => {
                    url = format!("{}{path}", self.origin())
                }
                _ => break,
            }
        }
        bail!("{} does not answer as Hugging Face does: check HF_ENDPOINT", self.endpoint)
    }

    /// Writes the whole of `remote` to the disk, or fails.
    pub fn download(&self, remote: &Remote, label: &str, mut to: File) -> Result<()> {
        let response = self.send(self.agent.get(&remote.url))?;
        let size = remote.size.or(response.body().content_length());
        // A body in chunks marks its own end, which the reader checks.
        let has_end = size.is_some() || response.headers().contains_key("transfer-encoding");
        ensure!(has_end, "the server does not tell the file's size");

        let style = "{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
        let bar = size.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(ProgressStyle::with_template(style)?);
        let bar = bar.with_message(label.to_owned()).with_finish(ProgressFinish::AndClear);
        let body = bar.wrap_read(response.into_body().into_reader());
        let copied = io::copy(&mut BufReader::with_capacity(1 << 20, body), &mut to);
        let copied = copied.context("the download broke off")?;
        if let Some(size) = size {
            ensure!(copied == size, "the download broke off: it gave {copied} bytes of {size}");
        }
        Ok(to.sync_all()?)
    }

    /// The endpoint without its path.
    fn origin(&self) -> String {
        self.endpoint.split('/').take(3).collect::<Vec<_>>().join("/")
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let endpoint = &self.endpoint;
        let response = request.call().map_err(|why| {
            anyhow!("cannot reach {endpoint} ({why}); with no network, give --model a folder, or `seeded`")
        })?;
        let status = response.status();
        match status.as_u16() {
            200..=399 => Ok(response),
            // The server does not tell a model that is missing from one that is private.
            401 | 403 | 404 => bail!(
                "{endpoint} has no such model or file ({status}): check the name, or set HF_TOKEN \
                 for a private model"
            ),
            _ => bail!("{endpoint} answered {status}: try again later"),
        }
    }
}
