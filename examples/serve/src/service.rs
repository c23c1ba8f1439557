//! The routes, and what they refuse.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use edges::picture;
use image::{GrayImage, ImageDecoder, ImageError};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use wakeline::{Device, ErrorKind};

use crate::body::Unread;
use crate::engine::Engine;

/// The flags that limit what a client may ask.
#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// A longer body gets 413
    #[arg(long, value_name = "N", default_value_t = 32 << 20)]
    max_bytes: usize,
    /// A larger image gets 413
    #[arg(long, value_name = "N", default_value = "50000000")]
    max_pixels: u64,
    /// While this many are being served, another request gets 503
    #[arg(long, value_name = "N", default_value = "64")]
    max_requests: u16,
    /// A body that takes longer to arrive gets 408
    #[arg(long, value_name = "N", default_value = "30")]
    max_upload_seconds: u32,
}

/// A status, and the reason as plain text.
pub type Refusal = (StatusCode, String);

/// The right to be served. Each stage of a request's work holds it, so a client that hangs up frees
/// it only once that work has stopped, and cannot get round the limit.
pub type Slot = Arc<OwnedSemaphorePermit>;

struct Service {
    device: Device,
    engine: Engine,
    limits: Limits,
    slots: Arc<Semaphore>,
}

/// `POST /edges` and `GET /stats`, served by `device`.
pub async fn routes(device: &Device, limits: Limits) -> wakeline::Result<Router> {
    let slots = Arc::new(Semaphore::new(limits.max_requests.into()));
    let service =
        Service { device: device.clone(), engine: Engine::start(device).await?, limits, slots };
    let routes = Router::new().route("/edges", post(edges)).route("/stats", get(stats));
    Ok(routes.with_state(Arc::new(service)))
}

async fn edges(State(service): State<Arc<Service>>, request: Request) -> Response {
    match service.edges(Unread::new(request)).await {
        Ok(png) => ([(header::CONTENT_TYPE, "image/png")], png).into_response(),
        Err((status, why)) => {
            let retry =
                (status == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
            (status, retry, why + "\n").into_response()
        }
    }
}

impl Service {
    async fn edges(&self, body: Unread) -> Result<Vec<u8>, Refusal> {
        let Limits { max_bytes, max_pixels, max_requests, max_upload_seconds } = self.limits;
        body.check_length(max_bytes)?;
        let slot = self.slots.clone().try_acquire_owned().map(Arc::new).map_err(|_| {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{max_requests} requests are being served"))
        })?;
        let bytes = body.read(max_bytes, Duration::from_secs(max_upload_seconds.into())).await?;
        let image = off_the_executor(&slot, move || decode(&bytes, max_pixels)).await?;
        let edges = self.engine.edges(image, slot.clone()).await.map_err(|error| {
            let status = match error.kind() {
                ErrorKind::OutOfMemory | ErrorKind::BacklogFull => StatusCode::SERVICE_UNAVAILABLE,
                // A side of the image is past the device's largest grid.
                ErrorKind::InvalidInput => StatusCode::PAYLOAD_TOO_LARGE,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            (status, error.to_string())
        })?;
        off_the_executor(&slot, move || picture::png(&edges).map_err(internal)).await
    }
}

/// Runs `work` on a blocking thread, unless the client hangs up before its turn.
async fn off_the_executor<T: Send + 'static>(
    slot: &Slot,
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let ((reply, result), slot) = (oneshot::channel(), slot.clone());
    tokio::task::spawn_blocking(move || {
        let result = (!reply.is_closed()).then(work);
        drop(slot);
        result.map(|result| reply.send(result).is_ok())
    });
    result.await.map_err(|_| internal("the codec panicked"))?
}

fn decode(bytes: &[u8], max_pixels: u64) -> Result<GrayImage, Refusal> {
    let refusal = |error| match error {
        ImageError::Limits(_) => (StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
        _ => (StatusCode::BAD_REQUEST, format!("cannot read the body as a PNG or JPEG: {error}")),
    };
    let decoder = picture::open(bytes).map_err(refusal)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > max_pixels {
        let why =
            format!("the image is {width}×{height}, and may have at most {max_pixels} pixels");
        return Err((StatusCode::PAYLOAD_TOO_LARGE, why));
    }
    picture::decode(decoder).map_err(refusal)
}

fn internal(why: impl ToString) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, why.to_string())
}

async fn stats(State(service): State<Arc<Service>>) -> Json<serde_json::Value> {
    let Service { device, limits, slots, .. } = &*service;
    let (stats, memory) = (device.stats(), device.memory());
    Json(json!({
        "device": device.info().to_string(),
        "plan": device.wait_plan().to_string(),
        "waits": stats.waits,
        "immediate": stats.immediate,
        "ended_sleeping": stats.ended_sleeping,
        "ended_spinning": stats.ended_spinning,
        "ended_parked": stats.ended_parked,
        "slept_seconds": stats.slept.as_secs_f64(),
        "spun_seconds": stats.spun.as_secs_f64(),
        "parked_seconds": stats.parked.as_secs_f64(),
        "backstop_queries": stats.backstop_queries,
        "requests_in_progress": usize::from(limits.max_requests) - slots.available_permits(),
        "bytes_in_use": memory.in_use + memory.staging_in_use,
        "bytes_pooled": memory.pooled + memory.staging_pooled,
    }))
}
