//! Finds the edges in a picture, on any device.

pub mod filter;
pub mod picture;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{anyhow, ensure};
use clap::Parser;
use filter::Filter;
use wakeline::Device;

/// Finds the edges in a picture: a 3×3 blur, then Sobel.
#[derive(Parser)]
#[command(name = "edges")]
pub struct Options {
    /// A PNG or JPEG. Without one, a test card is drawn.
    input: Option<PathBuf>,
    /// Where to write the PNG [default: edges.png]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// auto, or a back end such as cpu or opencl, with an optional :index
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// Runs the filter this many times, so that the wait can learn how long it takes
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroU32,
}

/// Writes the PNG, and returns a summary to print.
pub async fn run(options: Options) -> anyhow::Result<String> {
    let out = options.out.as_deref().unwrap_or(Path::new("edges.png"));
    let image = match &options.input {
        None => picture::test_card(),
        Some(input) => {
            let image = picture::read(input)
                .map_err(|why| anyhow!("cannot read {input:?} as a PNG or JPEG: {why}"))?;
            let replaces_input = out.canonicalize().ok() == Some(input.canonicalize()?);
            ensure!(
                options.out.is_some() || !replaces_input,
                "the output would replace {input:?}; give --out"
            );
            image
        }
    };
    let device = Device::open(&options.device)?;
    let (filter, stream) = (Filter::build(&device).await?, device.stream()?);

    let started = Instant::now();
    let edges = filter.apply(&stream, &image).await?;
    let mut time = format!("{:.2?}", started.elapsed());
    if let Some(more) = NonZeroU32::new(options.repeat.get() - 1) {
        let started = Instant::now();
        for _ in 0..more.get() {
            filter.apply(&stream, &image).await?;
        }
        time += &format!(", then {:.2?} each", started.elapsed() / more.get());
    }
    std::fs::write(out, picture::png(&edges)?)
        .map_err(|why| anyhow!("cannot write {out:?}: {why}"))?;

    let (info, plan, stats) = (device.info(), device.wait_plan(), device.stats());
    Ok(format!(
        "device  {info} ({})\n\
         time    {time} for {}×{} pixels, with upload and download\n\
         waits   {} with plan {plan}: {} done at once, {} in a sleep, {} in a spin, {} parked\n\
         \x20       slept {:.2?}, spun {:.2?}, parked {:.2?}\n\
         wrote   {}\n",
        info.name,
        image.width(),
        image.height(),
        stats.waits,
        stats.immediate,
        stats.ended_sleeping,
        stats.ended_spinning,
        stats.ended_parked,
        stats.slept,
        stats.spun,
        stats.parked,
        out.display(),
    ))
}
