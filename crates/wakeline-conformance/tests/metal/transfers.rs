//! Copies and fills give the right bytes, through blits that the model holds to whole words.

use wakeline::{Element, Rect, Result, block_on};

use super::Rig;

/// On both sides of the length from which a ragged range is split.
const LENGTHS: [usize; 8] = [1, 2, 4, 7, 300, 16_384, 16_385, 16_387];

fn noise(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn copies_between_any_offsets_touch_only_their_range() -> Result<()> {
    let Rig { stream, .. } = Rig::new()?;
    for len in LENGTHS {
        let data = noise(len + 8);
        let x = stream.upload(&data)?;
        for (from, to) in (0..4).flat_map(|from| (0..5).map(move |to| (from, to))) {
            let (mut y, mut expected) = (stream.zeros::<u8>(len + 8)?, vec![0; len + 8]);
            stream.copy(x.slice(from..from + len)?, y.slice_mut(to..to + len)?)?;
            expected[to..to + len].copy_from_slice(&data[from..from + len]);
            assert!(block_on(stream.download(&y))? == expected, "{len} from {from} to {to}");
            assert!(block_on(stream.download(y.slice(to..)?))? == expected[to..]);
        }
    }
    Ok(())
}

#[test]
fn fills_of_any_pattern_touch_only_their_range() -> Result<()> {
    fn check<const N: usize>(lengths: &[usize]) -> Result<()>
    where
        [u8; N]: Element,
    {
        let (Rig { stream, .. }, value) =
            (Rig::new()?, std::array::from_fn(|at| (at % 251) as u8 + 1));
        for (at, len) in (0..4).flat_map(|at| lengths.iter().map(move |len| (at, *len))) {
            let (mut y, mut expected) = (stream.zeros::<[u8; N]>(len + 5)?, vec![[0; N]; len + 5]);
            stream.fill(y.slice_mut(at..at + len)?, value)?;
            expected[at..at + len].fill(value);
            assert!(block_on(stream.download(&y))? == expected, "{len} of {N} bytes at {at}");
        }
        Ok(())
    }
    check::<1>(&LENGTHS)?;
    check::<2>(&LENGTHS)?;
    check::<3>(&LENGTHS[..5])?;
    check::<12>(&LENGTHS[..5])?;
    // The longest that goes by value, and one that has to be staged.
    check::<4080>(&[1, 3])?;
    check::<5001>(&[1, 2, 15])
}

#[test]
fn rectangles_of_bytes_and_of_words_are_copied() -> Result<()> {
    let Rig { stream, .. } = Rig::new()?;
    let data = noise(600 * 9);
    let x = stream.upload(&data)?;
    for (left, width, from_pitch, to_pitch) in
        [(1, 3, 7, 5), (4, 8, 16, 12), (0, 5, 5, 5), (2, 511, 600, 513), (0, 1, 600, 1)]
    {
        let (mut y, mut expected) = (stream.zeros::<u8>(to_pitch * 9)?, vec![0; to_pitch * 9]);
        let rect = Rect::new(width, 7).source(left, 1, from_pitch).target(0, 2, to_pitch);
        stream.copy_2d(&x, &mut y, rect)?;
        for row in 0..7 {
            let source = &data[(row + 1) * from_pitch + left..][..width];
            expected[(row + 2) * to_pitch..][..width].copy_from_slice(source);
        }
        assert_eq!(block_on(stream.download(&y))?, expected, "{rect:?}");
    }
    Ok(())
}
