//! Compiles a CUDA or HIP program once, and loads its binary from a file in later runs.
//!
//! `cargo run --example saved_binary -- cuda target`, twice. The arguments are a device and a folder.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, process};

use wakeline::{Device, Grid, Program, Source, block_on};

const TEXT: &str = "
template <class T> __global__ void bump(unsigned n, T *y) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += 1;
}";
const KERNEL: &str = "bump<unsigned>";

fn load_or_compile(device: &Device, folder: &Path) -> anyhow::Result<Program> {
    // The file's name changes with all that the binary depends on. Add any defines, headers and flags.
    let mut key = DefaultHasher::new();
    (TEXT, KERNEL, &device.info().architecture, &device.info().driver).hash(&mut key);
    let path = folder.join(format!("bump-{:016x}.bin", key.finish()));

    let mut source = Source::new().cuda(TEXT).hip(TEXT).instantiate(KERNEL);
    let saved = fs::read(&path).ok();
    if let Some(bytes) = &saved {
        // SAFETY: only this program writes the file, and it does so all at once.
        source = unsafe { source.cuda_binary(bytes).hip_binary(bytes) };
    }
    // If the binary does not load, the text is compiled.
    let program = block_on(device.build(source))?;
    let binary = program.binary()?;
    if saved.as_ref() == Some(&binary) {
        println!("loaded {}", path.display());
    } else {
        // A rename is atomic, so that a crash or a second process never leaves half a binary.
        let partial = path.with_extension(process::id().to_string());
        fs::write(&partial, binary)?;
        fs::File::options().write(true).open(&partial)?.sync_all()?;
        fs::rename(&partial, &path)?;
        println!("compiled and saved {}", path.display());
    }
    Ok(program)
}

fn main() -> anyhow::Result<()> {
    let [device, folder] = &Vec::from_iter(env::args().skip(1))[..] else {
        anyhow::bail!("usage: saved_binary DEVICE FOLDER, where the device is cuda or hip");
    };
    let device = Device::open(device)?;
    let bump = load_or_compile(&device, Path::new(folder))?.kernel(KERNEL)?;
    let stream = device.stream()?;
    let mut y = stream.upload(&[1u32, 2, 3])?;
    // SAFETY: the types match, and the kernel stays within the three elements.
    unsafe { stream.launch(&bump, Grid::linear(3), (3u32, &mut y)) }?;
    assert_eq!(block_on(stream.download(&y))?, [2, 3, 4]);
    Ok(())
}
