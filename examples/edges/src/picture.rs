//! Reads, draws and writes grey images.

use std::io::{self, Cursor};
use std::path::Path;

use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, Luma};

/// Reads a PNG or JPEG, whatever its name, and turns it upright as a viewer would.
pub fn read(path: &Path) -> anyhow::Result<GrayImage> {
    Ok(decode(open(&std::fs::read(path)?)?)?)
}

/// Decodes only the header, which tells the size.
pub fn open(file: &[u8]) -> ImageResult<impl ImageDecoder> {
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format()?;
    if reader.format() == Some(ImageFormat::Jpeg) && !jpeg_is_whole(file) {
        let why = "the JPEG is cut short: its end marker is missing";
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, why).into());
    }
    reader.into_decoder()
}

/// The decoder would paint what is missing grey, and say nothing.
fn jpeg_is_whole(mut rest: &[u8]) -> bool {
    loop {
        let skip = match *rest {
            [] => return false,
            [0xFF, 0xD9, ..] => return true,
            // A segment with a length, which may hold a thumbnail with an end marker of its own.
            [0xFF, 0xC0..=0xCF | 0xDA..=0xFE, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        rest = rest.get(skip..).unwrap_or_default();
    }
}

/// Decodes the pixels of a file that [`open`] accepted, upright and in grey.
pub fn decode(mut decoder: impl ImageDecoder) -> ImageResult<GrayImage> {
    // A small file can claim a huge size.
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_luma8())
}

/// Encodes the image as a PNG file.
pub fn png(image: &GrayImage) -> ImageResult<Vec<u8>> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, ImageFormat::Png).map(|()| bytes.into_inner())
}

/// Rings in the middle, steps of grey below them, and a chequerboard around.
pub fn test_card() -> GrayImage {
    GrayImage::from_fn(1280, 720, |x, y| {
        let radius = (x.abs_diff(640).pow(2) + y.abs_diff(320).pow(2)).isqrt();
        Luma([match (radius, y) {
            (..280, _) => 30 + radius / 35 % 2 * 200,
            (_, 640..) => x / 160 * 36,
            _ => 100 + (x / 80 + y / 80) % 2 * 40,
        } as u8])
    })
}
