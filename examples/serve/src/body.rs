//! Reads a request's body within limits.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use crate::service::Refusal;

/// How long the rest of a refused body is read for.
const LINGER: Duration = Duration::from_secs(5);

/// A body that has not been read to its end.
pub struct Unread {
    parts: Option<BodyDataStream>,
    /// The length that the client states, or 0.
    stated: u64,
    /// The client sends nothing until the first read tells it to.
    held_back: bool,
}

impl Unread {
    pub fn new(request: Request) -> Self {
        let held_back = request.headers().contains_key(header::EXPECT);
        let stated = request.body().size_hint().lower();
        Self { parts: Some(request.into_body().into_data_stream()), stated, held_back }
    }

    /// Refuses a body that says that it is too long, before any of it has come.
    pub fn check_length(&self, most: usize) -> Result<(), Refusal> {
        if self.stated > most as u64 { Err(too_long(most)) } else { Ok(()) }
    }

    pub async fn read(mut self, most: usize, patience: Duration) -> Result<Vec<u8>, Refusal> {
        self.held_back = false;
        let mut bytes = Vec::new();
        let read = async {
            let cut = |why| (StatusCode::BAD_REQUEST, format!("cannot read the body: {why}"));
            while let Some(parts) = &mut self.parts {
                match parts.try_next().await.map_err(cut)? {
                    Some(part) if bytes.len() + part.len() > most => return Err(too_long(most)),
                    Some(part) => bytes.extend_from_slice(&part),
                    None => self.parts = None,
                }
            }
            Ok(())
        };
        let late = |_| (StatusCode::REQUEST_TIMEOUT, format!("the body took over {patience:?}"));
        timeout(patience, read).await.map_err(late)?.map(|()| bytes)
    }
}

impl Drop for Unread {
    /// Many clients send all before they read. To close on them would hide the answer behind a
    /// broken pipe, so the rest is read and thrown away while the answer goes out.
    fn drop(&mut self) {
        if let Some(mut parts) = self.parts.take().filter(|_| !self.held_back) {
            tokio::spawn(timeout(
                LINGER,
                async move { while let Some(Ok(_)) = parts.next().await {} },
            ));
        }
    }
}

fn too_long(most: usize) -> Refusal {
    (StatusCode::PAYLOAD_TOO_LARGE, format!("the body may have at most {most} bytes"))
}
