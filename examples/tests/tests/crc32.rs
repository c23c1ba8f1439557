//! The `crc32` example.

use std::ffi::OsStr;
use std::io::{self, Read};

use clap::Parser;
use crc32::{CHUNK, Crc, HOST_BUFFERS, Options, line, run};

fn noise(len: usize) -> Vec<u8> {
    (0..len as u64).map(|at| (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 43) as u8).collect()
}

/// Whether all was read, and what went to standard output and to standard error.
fn crc32(args: &[&OsStr], stdin: impl Read + Send + 'static) -> (bool, String, String) {
    let options = Options::parse_from(["crc32".as_ref()].iter().chain(args));
    let (mut out, mut err) = (Vec::new(), Vec::new());
    let all_read = wakeline::block_on(run(options, stdin, &mut out, &mut err)).unwrap();
    (all_read, String::from_utf8(out).unwrap(), String::from_utf8(err).unwrap())
}

#[test]
fn every_device_agrees_with_zlib_around_every_boundary() {
    let folder = tempfile::tempdir().unwrap();
    let (run, chunk) = (4 * 128, 4 * CHUNK);
    let sizes = (0..10).chain([run - 1, run, run + 4, run * 64 + 4, run * 128, run * 128 + 7]);
    let sizes = sizes.chain([chunk - 1, chunk, chunk + 1, chunk * (HOST_BUFFERS + 1) + 12_345]);
    let (mut paths, mut expected) = (Vec::new(), String::new());
    for size in sizes {
        let (path, data) = (folder.path().join(format!("{size} bytes")), noise(size));
        std::fs::write(&path, &data).unwrap();
        expected += &format!("{:08x}  {}\n", crc32fast::hash(&data), path.display());
        paths.push(path);
    }
    for info in wakeline::devices() {
        let device = format!("--device={info}");
        let args: Vec<&OsStr> = paths.iter().map(AsRef::as_ref).chain([device.as_ref()]).collect();
        assert_eq!(crc32(&args, io::empty()), (true, expected.clone(), String::new()), "{info}");
    }
}

#[test]
fn standard_input_is_the_default_and_may_come_in_pieces() {
    let pieces = || b"12".chain(&b"34567"[..]).chain(&b"89"[..]);
    assert_eq!(crc32(&["--device= CPU".as_ref()], pieces()).1, "cbf43926  -\n");
    let twice = ["-", "-", "--device=cpu"].map(OsStr::new);
    assert_eq!(crc32(&twice, pieces()).1, "cbf43926  -\n00000000  -\n");
}

#[test]
fn an_unreadable_file_is_named_and_the_others_are_done() {
    struct Breaks;
    impl Read for Breaks {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the disk is on fire"))
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let (missing, good) = (folder.path().join("missing"), folder.path().join("good"));
    std::fs::write(&good, "123456789").unwrap();
    let args = [
        missing.as_ref(),
        folder.path().as_ref(),
        "-".as_ref(),
        good.as_ref(),
        "--device=cpu".as_ref(),
    ];
    let (all_read, out, err) = crc32(&args, io::repeat(1).take(4 * CHUNK as u64 + 9).chain(Breaks));
    assert!(!all_read);
    assert_eq!(out, format!("cbf43926  {}\n", good.display()));
    let lines: Vec<_> = err.lines().collect();
    assert!(lines.len() == 3 && lines[0].contains("missing") && lines[2].contains("fire"), "{err}");
}

#[test]
fn a_name_cannot_forge_a_line() {
    assert_eq!(line(Crc(1), "a\\b\n00000000  c".as_ref()), b"\\00000001  a\\\\b\\n00000000  c\n");
}
