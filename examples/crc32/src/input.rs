//! Reads files into pinned buffers, on a thread of its own.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use async_channel::{Receiver, Sender};
use wakeline::HostBuffer;

pub struct Chunk {
    pub host: HostBuffer<u32>,
    pub bytes: usize,
    /// Set on a file's last chunk, to how the reading ended.
    pub end: Option<io::Result<()>>,
}

pub fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Gives at least one chunk for each file, in buffers that it takes from `empty`. It stops early if
/// either channel is closed.
pub fn read(
    files: Vec<PathBuf>,
    mut stdin: impl Read + Send + 'static,
    empty: Receiver<HostBuffer<u32>>,
) -> Receiver<Chunk> {
    let (full, chunks) = async_channel::unbounded();
    std::thread::spawn(move || {
        files.iter().try_for_each(|path| match is_stdin(path) {
            true => read_one(Ok(&mut stdin), &empty, &full),
            false => read_one(File::open(path), &empty, &full),
        })
    });
    chunks
}

fn read_one(
    file: io::Result<impl Read>,
    empty: &Receiver<HostBuffer<u32>>,
    full: &Sender<Chunk>,
) -> Option<()> {
    let mut host = empty.recv_blocking().ok()?;
    let (bytes, end) = match file {
        Err(error) => (0, Err(error)),
        Ok(mut file) => loop {
            match fill(&mut file, bytemuck::cast_slice_mut(&mut host)) {
                Ok(bytes) if bytes == size_of_val(&*host) => {
                    full.send_blocking(Chunk { host, bytes, end: None }).ok()?;
                    host = empty.recv_blocking().ok()?;
                }
                Ok(bytes) => break (bytes, Ok(())),
                Err(error) => break (0, Err(error)),
            }
        },
    };
    full.send_blocking(Chunk { host, bytes, end: Some(end) }).ok()
}

/// Reads until `buffer` is full or the file ends. A pipe gives less than is asked for.
fn fill(file: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(bytes) => filled += bytes,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
