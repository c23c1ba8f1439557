//! Parts of a buffer and imports: commands and kernels get the right range of the `MTLBuffer`.

use std::sync::Arc;

use wakeline::ErrorKind::InvalidInput;
use wakeline::{Grid, RawBuffer, Result, Source, block_on};

use super::{Rig, eventually, fails};

#[test]
fn transfers_keep_to_a_part_whose_end_is_within_a_word() -> Result<()> {
    let Rig { stream, .. } = Rig::new()?;
    // The long parts are blitted, and the short ones go to a kernel.
    for len in [16, 16_400] {
        let mut parts = stream.upload(&vec![9u8; 3 * len + 7])?.into_chunks(len)?;
        let [first, second, third, last] = &mut parts[..] else { panic!("{parts:?}") };
        stream.fill(second.slice_mut(1..)?, 1)?;
        stream.copy(second.slice(..7)?, &mut *last)?;
        stream.fill(third.slice_mut(4..16)?.cast()?, [[2u8, 3, 4, 5]; 3])?;
        let mut expected = [vec![9; len], vec![1; len], vec![9; len], vec![9, 1, 1, 1, 1, 1, 1]];
        expected[1][0] = 9;
        expected[2][4..16].copy_from_slice(&[2, 3, 4, 5].repeat(3));
        for (part, expected) in [first, second, third, last].into_iter().zip(expected) {
            assert!(block_on(stream.download(&*part))? == expected, "parts of {len}");
        }
    }
    Ok(())
}

#[test]
fn a_kernel_gets_a_part_of_an_import_with_its_own_start_and_length() -> Result<()> {
    let rig = Rig::new()?;
    let source = Source::new().wgsl(
        "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
         @compute @workgroup_size(1) fn k() { y[0] = arrayLength(&y); }",
    );
    let kernel = block_on(rig.device.build(source))?.kernel("k")?;
    let theirs = Arc::new(rig.stream.upload(&Vec::from_iter(0..64u32))?.split_at(4)?.1);
    let raw = theirs.raw()?;
    assert_eq!((raw.offset, raw.bytes), (16, 240));
    // SAFETY: the owner keeps the memory, and one stream orders all its uses.
    let ours = unsafe { rig.device.import::<u32>(raw, 20, theirs) }?;
    let mut part = ours.into_chunks(8)?.remove(1);
    // SAFETY: the kernel writes one element.
    unsafe { rig.stream.launch(&kernel, Grid::linear(1), (&mut part,)) }?;
    rig.stream.record().wait()?;
    let (binds, _) = rig.gpu().launches.remove(0);
    let first_word = |bytes: &[u8]| u32::from_ne_bytes(*bytes.first_chunk().expect("a word"));
    let seen = Vec::from_iter(binds.iter().map(|(_, bytes)| first_word(bytes)));
    assert_eq!(seen, [12, 32], "its first element, and its bytes in the table of sizes");
    Ok(())
}

#[test]
fn an_import_is_checked_against_its_buffer_and_keeps_its_owner() -> Result<()> {
    let rig = Rig::new()?;
    let (theirs, owner) = (block_on(rig.device.alloc::<u8>(256))?, Arc::new(()));
    let RawBuffer { handle, .. } = theirs.raw()?;
    // SAFETY: the buffer is there to the end, and is used only when the import's work is done.
    let import = |raw| unsafe { rig.device.import::<u8>(raw, 16, owner.clone()) };
    fails(import(RawBuffer::new(handle, 256, 16)), InvalidInput, &["has only 256 bytes"]);
    fails(import(RawBuffer::new(handle, usize::MAX - 15, 16)), InvalidInput, &["has only"]);

    let mut ours = import(RawBuffer::new(handle, 240, 16))?;
    let earlier = rig.commits().len();
    rig.gpu().held = true;
    rig.stream.fill(&mut ours, 7)?;
    drop(ours);
    eventually(|| rig.commits().len() > earlier);
    // This waits for the releases that have been queued.
    block_on(rig.device.trim())?;
    assert_eq!(Arc::strong_count(&owner), 2);
    rig.gpu().held = false;
    rig.end(earlier, Ok(1.0));
    eventually(|| Arc::strong_count(&owner) == 1);
    assert_eq!(block_on(rig.stream.download(theirs.slice(239..)?))?, [&[0][..], &[7; 16]].concat());
    Ok(())
}
