//! Streams files of any size through a kernel, and prints their CRC-32.

mod crc;
mod fold;
mod input;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use clap::Parser;
pub use crc::Crc;
pub use fold::CHUNK;
use fold::{Folder, Scratch};
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use input::Chunk;
use wakeline::{Device, HostBuffer, Lane, Pipeline};

const LANES: usize = 3;
/// One for each lane, one to read into, and one that waits between the two.
pub const HOST_BUFFERS: usize = LANES + 2;

/// Prints the CRC-32 of each file, as zlib computes it.
#[derive(Parser)]
#[command(name = "crc32")]
pub struct Options {
    /// Files to read, where - is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    /// auto, or a back end such as cpu or opencl, with an optional :index
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
}

/// What is left of a chunk once the device has folded its whole words.
struct Folded {
    sum: u32,
    words: usize,
    tail: Vec<u8>,
    end: Option<io::Result<()>>,
}

/// Prints a line for each file, and says whether every file could be read.
pub async fn run(
    options: Options,
    stdin: impl Read + Send + 'static,
    out: &mut impl Write,
    err: &mut impl Write,
) -> anyhow::Result<bool> {
    let device = Device::open(&options.device)?;
    let folder = &Folder::build(&device).await?;
    let (recycle, empty) = async_channel::unbounded();
    for _ in 0..HOST_BUFFERS {
        recycle.try_send(device.pinned(CHUNK).await?)?;
    }

    let (bar, recycle) = (progress_bar(&options.files)?, &recycle);
    let mut results = Pipeline::new(&device)
        .lanes(LANES)
        .state(|lane| async move { Scratch::new(lane.stream()) })
        .map(input::read(options.files.clone(), stdin, empty), |lane, chunk| async move {
            let (folded, host) = fold_chunk(folder, lane, chunk).await?;
            // The reader has gone once it has read everything.
            _ = recycle.try_send(host);
            Ok::<_, wakeline::Error>(folded)
        });

    let mut all_read = true;
    for path in &options.files {
        let mut crc = Crc::default();
        let end = loop {
            let chunk = results.try_next().await?.expect("each file has a last chunk");
            crc.append_words(chunk.sum, chunk.words);
            chunk.tail.iter().for_each(|byte| crc.append_byte(*byte));
            bar.inc((4 * chunk.words + chunk.tail.len()) as u64);
            if let Some(end) = chunk.end {
                break end;
            }
        };
        all_read &= end.is_ok();
        bar.suspend(|| match end {
            Ok(()) => out.write_all(&line(crc, path)),
            Err(why) => writeln!(err, "crc32: cannot read {path:?}: {why}"),
        })?;
    }
    Ok(all_read)
}

async fn fold_chunk(
    folder: &Folder,
    mut lane: Lane<Scratch>,
    Chunk { mut host, bytes, end }: Chunk,
) -> wakeline::Result<(Folded, HostBuffer<u32>)> {
    let ((stream, scratch), words) = (lane.parts(), bytes / 4);
    let tail = bytemuck::cast_slice(&host)[4 * words..bytes].to_vec();
    let mut sum = 0;
    if words == CHUNK {
        let uploaded = stream.write_from(&mut scratch.words, host);
        sum = folder.fold(stream, scratch, words).await?;
        host = uploaded.await?;
    } else if words > 0 {
        stream.write(scratch.words.slice_mut(..words)?, &host[..words])?;
        sum = folder.fold(stream, scratch, words).await?;
    }
    Ok((Folded { sum, words, tail, end }, host))
}

/// The line to print for a file. A name with a line break in it is escaped as `sha256sum` does, so
/// that each file has one line.
pub fn line(Crc(crc): Crc, path: &Path) -> Vec<u8> {
    let name = path.as_os_str().as_encoded_bytes();
    if name.contains(&b'\n') {
        let name = path.to_string_lossy().replace('\\', "\\\\").replace('\n', "\\n");
        return format!("\\{crc:08x}  {name}\n").into_bytes();
    }
    [format!("{crc:08x}  ").as_bytes(), name, b"\n"].concat()
}

/// It draws on standard error, if that is a terminal. A pipe has no size, and so gets no bar.
fn progress_bar(files: &[PathBuf]) -> anyhow::Result<ProgressBar> {
    let size = |path: &PathBuf| match path.metadata() {
        _ if input::is_stdin(path) => None,
        Ok(file) if !file.is_dir() => file.is_file().then_some(file.len()),
        _ => Some(0),
    };
    let (bar, template) = match files.iter().map(size).sum() {
        Some(total) => {
            (ProgressBar::new(total), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        }
        None => (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec}"),
    };
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear))
}
