//! One pipeline that all requests share.

use edges::filter::Filter;
use futures::StreamExt;
use image::GrayImage;
use tokio::sync::oneshot;
use wakeline::{Device, Error, ErrorKind, Pipeline, Result};

use crate::service::Slot;

const LANES: usize = 4;

struct Job {
    image: GrayImage,
    reply: oneshot::Sender<Result<GrayImage>>,
    /// Held until the device is done, even if the client has gone.
    _slot: Slot,
}

/// Its task ends when it is dropped and the jobs have drained.
pub struct Engine {
    /// The slots bound it.
    jobs: async_channel::Sender<Job>,
}

impl Engine {
    pub async fn start(device: &Device) -> Result<Self> {
        let filter = Filter::build(device).await?;
        let pipeline = Pipeline::new(device).lanes(LANES).unordered();
        let (jobs, queue) = async_channel::unbounded::<Job>();
        tokio::spawn(async move {
            let filter = &filter;
            let mut done = pipeline.map(queue, |lane, Job { image, reply, _slot }| async move {
                if !reply.is_closed() {
                    let edges = filter.apply(lane.stream(), &image).await;
                    if edges.is_err() {
                        // The client hears of it, so the pipeline need not.
                        lane.discard();
                    }
                    _ = reply.send(edges);
                }
                drop(_slot);
                Ok::<_, Error>(())
            });
            while let Some(result) = done.next().await {
                _ = result.inspect_err(|error| eprintln!("serve: {error}"));
            }
        });
        Ok(Self { jobs })
    }

    pub async fn edges(&self, image: GrayImage, slot: Slot) -> Result<GrayImage> {
        let (reply, edges) = oneshot::channel();
        // A job that is dropped, here or later, shows as a reply that never comes.
        _ = self.jobs.try_send(Job { image, reply, _slot: slot });
        edges
            .await
            .map_err(|_| Error::new(ErrorKind::Other, "the device could not take the job"))?
    }
}
