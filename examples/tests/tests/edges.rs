//! The `edges` example.

use std::ffi::OsStr;
use std::path::Path;

use clap::Parser;
use edges::filter::{self, Filter};
use edges::{Options, picture, run};
use image::{GrayImage, ImageEncoder, Luma, RgbImage};
use wakeline::Device;

/// The definition, as a plain loop that shares nothing with the kernels.
fn reference(image: &GrayImage) -> GrayImage {
    let (width, height) = image.dimensions();
    let convolve = |image: &GrayImage, x: u32, y: u32, weights: [i32; 9]| {
        let at = |n: u32, step: u32, len: u32| (n + step).saturating_sub(1).min(len - 1);
        let pixel =
            |i: u32| i32::from(image.get_pixel(at(x, i % 3, width), at(y, i / 3, height))[0]);
        (0..).zip(weights).map(|(i, weight)| weight * pixel(i)).sum::<i32>()
    };
    let blurred = GrayImage::from_fn(width, height, |x, y| {
        Luma([((convolve(image, x, y, [1, 2, 1, 2, 4, 2, 1, 2, 1]) + 8) >> 4) as u8])
    });
    GrayImage::from_fn(width, height, |x, y| {
        let gx = convolve(&blurred, x, y, [-1, 0, 1, -2, 0, 2, -1, 0, 1]);
        let gy = convolve(&blurred, x, y, [-1, -2, -1, 0, 0, 0, 1, 2, 1]);
        Luma([(gx.abs() + gy.abs()).min(255) as u8])
    })
}

fn noise(width: u32, height: u32) -> GrayImage {
    GrayImage::from_fn(width, height, |x, y| {
        Luma([((x * 31 + y * 57 + 5).wrapping_pow(3) / 7) as u8])
    })
}

fn edges(input: &Path, out: &Path) -> anyhow::Result<String> {
    let args: [&OsStr; 5] = [
        "edges".as_ref(),
        input.as_ref(),
        "--device= CPU ".as_ref(),
        "--out".as_ref(),
        out.as_ref(),
    ];
    wakeline::block_on(run(Options::parse_from(args)))
}

#[test]
fn every_device_matches_a_plain_loop_at_every_size() {
    for info in wakeline::devices() {
        let device = Device::open(info.to_string()).unwrap();
        let (filter, stream) =
            (wakeline::block_on(Filter::build(&device)).unwrap(), device.stream().unwrap());
        for (width, height) in
            [(1, 1), (1, 9), (9, 1), (2, 2), (64, 4), (65, 5), (63, 3), (301, 97)]
        {
            let image = noise(width, height);
            let edges = wakeline::block_on(filter.apply(&stream, &image)).unwrap();
            assert!(edges == reference(&image), "{width}×{height} on {info}");
        }
    }
}

#[test]
fn a_file_is_read_by_its_content_and_written_as_png() {
    let folder = tempfile::tempdir().unwrap();
    let (input, out) = (folder.path().join("really a PNG.JPG"), folder.path().join("out"));
    std::fs::write(&input, picture::png(&noise(20, 10)).unwrap()).unwrap();
    let summary = edges(&input, &out).unwrap();
    assert!(summary.contains("cpu:0") && summary.contains("20×10"), "{summary}");
    assert!(picture::read(&out).unwrap() == reference(&noise(20, 10)));
}

#[test]
fn a_photograph_is_turned_upright() {
    // A TIFF header, and one entry: orientation 6, a quarter turn clockwise.
    let exif = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(file.as_file());
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    encoder.write_image(&RgbImage::new(16, 8), 16, 8, image::ExtendedColorType::Rgb8).unwrap();
    assert_eq!(picture::read(file.path()).unwrap().dimensions(), (8, 16));
}

#[test]
fn a_jpeg_is_refused_wherever_it_is_cut_and_may_have_a_trailer() {
    let mut jpeg = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(&mut jpeg);
    // As a thumbnail would end.
    encoder.set_exif_metadata(b"\xFF\xD8\xFF\xD9".to_vec()).unwrap();
    encoder.encode_image(&noise(40, 40)).unwrap();
    let read = |bytes: &[u8]| picture::open(bytes).and_then(picture::decode);
    for len in 3..jpeg.len() {
        let error = read(&jpeg[..len]).expect_err("it is cut").to_string();
        assert!(error.contains("cut short"), "at {len}: {error}");
    }
    assert!(read(&[&jpeg[..], b"a phone's video"].concat()).unwrap() == read(&jpeg).unwrap());
}

#[test]
fn a_block_fits_any_limit() {
    let blocks = [1, 32, 100, 128, 256, 1024].map(filter::block_within);
    assert_eq!(blocks, [[1, 1], [32, 1], [64, 1], [64, 2], [64, 4], [64, 4]]);
}

#[test]
fn an_unreadable_image_is_named_and_the_output_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.png");
    std::fs::write(&out, "earlier work").unwrap();
    let png = picture::png(&noise(50, 50)).unwrap();
    for (name, bytes) in [("empty.png", &[][..]), ("text.jpg", b"hello"), ("cut.png", &png[..200])]
    {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    for name in ["empty.png", "text.jpg", "cut.png", "missing.png"] {
        let error = edges(&folder.path().join(name), &out).unwrap_err().to_string();
        assert!(error.contains("cannot read") && error.contains(name), "{error}");
    }
    assert_eq!(std::fs::read(out).unwrap(), b"earlier work");
}
