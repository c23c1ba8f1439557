//! Rectangles in images.

use crate::{Element, Error, Result, Slice};

/// Which rectangle [`Stream::copy_2d`](crate::Stream::copy_2d) copies, and to where.
///
/// All sizes count elements. A pitch is the distance between the starts of two rows. A side that
/// is not described is packed: it starts at (0, 0), and its pitch is the width.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let image = stream.upload(&[1u8, 2, 3, 4, 5, 6, 7, 8, 9])?;
/// let mut corner = stream.zeros(4)?;
/// stream.copy_2d(&image, &mut corner, wakeline::Rect::new(2, 2).source(1, 1, 3))?;
/// assert_eq!(wakeline::block_on(stream.download(&corner))?, [5, 6, 8, 9]);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) source: Side,
    pub(crate) target: Side,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Side {
    x: usize,
    y: usize,
    pub pitch: usize,
}

impl Rect {
    /// `height` rows of `width` elements.
    pub const fn new(width: usize, height: usize) -> Self {
        let packed = Side { x: 0, y: 0, pitch: width };
        Self { width, height, source: packed, target: packed }
    }

    /// Reads from column `x` and row `y` of an image with this pitch.
    #[must_use]
    pub const fn source(self, x: usize, y: usize, pitch: usize) -> Self {
        Self { source: Side { x, y, pitch }, ..self }
    }

    /// Writes to column `x` and row `y` of an image with this pitch.
    #[must_use]
    pub const fn target(self, x: usize, y: usize, pitch: usize) -> Self {
        Self { target: Side { x, y, pitch }, ..self }
    }

    /// The part of `image` from the rectangle's first element to its last.
    pub(crate) fn extent<'a, T: Element>(
        &self,
        side: Side,
        name: &str,
        image: Slice<'a, T>,
    ) -> Result<Slice<'a, T>> {
        let (Self { width, height, .. }, Side { x, y, pitch }) = (*self, side);
        if width == 0 || height == 0 {
            return image.slice(..0);
        }
        let start = y.saturating_mul(pitch).saturating_add(x);
        let end = start.saturating_add((height - 1).saturating_mul(pitch)).saturating_add(width);
        if x.saturating_add(width) > pitch || end > image.len() {
            return Err(Error::invalid(format_args!(
                "{width}×{height} at ({x}, {y}) does not fit the {name}, \
                 which has {} elements at a pitch of {pitch}",
                image.len()
            )));
        }
        image.slice(start..end)
    }
}
