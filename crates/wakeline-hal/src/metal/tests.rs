//! The parts that need no runtime above them: WGSL as MSL, plans of transfers, and the ledger.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use wakeline_core::{Bell, Port};

use super::ledger::Ledger;
use super::native::{self, SCALE};
use super::transfer::{self, Tile, TransferStep};
use super::translate::{Translation, to_msl};
use crate::ErrorKind::*;
use crate::{Error, Result};

fn translate(text: &str) -> Result<Vec<Translation>> {
    let all = to_msl(text.as_bytes(), &Default::default(), &native::Device::default().facts())?;
    all.into_iter().map(|(_, translation)| translation).collect()
}

/// The index that the MSL gives the parameter called `name`.
fn index_of(msl: &str, name: &str) -> Option<usize> {
    msl.split_once(&format!(" {name} [[buffer("))?.1.split(')').next()?.parse().ok()
}

/// The members of the MSL's table of sizes.
fn table_len(msl: &str) -> usize {
    let body =
        msl.split_once("struct _mslBufferSizes {").and_then(|(_, rest)| rest.split_once('}'));
    body.map_or(0, |(members, _)| members.matches("uint ").count())
}

#[test]
fn bindings_go_to_their_slots_and_the_sizes_follow_them() -> Result<()> {
    let Translation { text, function, table } = translate(SCALE)?.remove(0);
    let indices = ["x", "y", "s", "_buffer_sizes"].map(|name| index_of(&text, name));
    assert_eq!(indices, [0, 1, 2, 3].map(Some), "{text}");
    // The table is in the order of the declarations, so `x` is second.
    assert_eq!((&*table.sized, table_len(&text)), (&[Some(1), Some(0)][..], 2));
    assert!(text.contains("_buffer_sizes.size2 - 4 - 4"), "{text}");
    let place = |name| text.find(&format!("& {name}\n")).expect("it is a parameter");
    assert!(place("tile") < place("last") && !text.contains("[[threadgroup("), "{text}");
    assert!(table.layout.name == "kernel" && function != "kernel", "MSL reserves the name");
    assert!(text.contains(&format!("kernel void {function}(")));
    Ok(())
}

#[test]
fn an_atomic_is_guarded_by_its_buffers_size() -> Result<()> {
    let source = "@group(0) @binding(0) var<storage, read_write> y: array<atomic<u32>>;
        @compute @workgroup_size(1) fn k(@builtin(local_invocation_index) i: u32) {
            atomicAdd(&y[i], 1u);
        }";
    let text = translate(source)?.remove(0).text;
    let line = text.lines().find(|line| line.contains("atomic_fetch_add")).expect("it adds");
    assert!(line.contains("< 1 + (_buffer_sizes.size0"), "{line}");
    Ok(())
}

#[test]
fn every_wgsl_file_of_the_project_becomes_msl_with_its_bindings() -> Result<()> {
    let mut folders = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("..")];
    let mut texts = vec![("the test's own".into(), SCALE.to_owned())];
    while let Some(folder) = folders.pop() {
        for path in
            folder.read_dir().expect("a folder").map(|entry| entry.expect("an entry").path())
        {
            if path.extension().is_some_and(|extension| extension == "wgsl") {
                texts.push((
                    path.display().to_string(),
                    std::fs::read_to_string(path).expect("text"),
                ));
            } else if path.is_dir() && !path.ends_with("target") {
                folders.push(path);
            }
        }
    }
    for (path, text) in texts {
        for Translation { text, table, .. } in translate(&text).map_err(|why| why.then(&path))? {
            let slots = table.layout.buffers.len() + table.layout.uniforms().len();
            let indices = text.split("[[buffer(").skip(1).map(|rest| rest.split(')').next());
            let indices: Vec<usize> = indices.flatten().flat_map(str::parse).collect();
            assert!(indices.iter().all(|index| *index <= slots), "{path}");
            assert!((0..slots).all(|slot| indices.contains(&slot)), "{path}");
            assert_eq!(table_len(&text), table.sized.len(), "{path}");
            let params =
                text.rsplit("kernel void ").next().and_then(|rest| rest.split(") {").next());
            let shared = params.map(|params| params.matches("threadgroup ").count());
            assert_eq!(shared, Some(table.shared.len()), "{path}");
            assert!(index_of(&text, "_buffer_sizes").is_none_or(|at| at == slots), "{path}");
        }
    }
    Ok(())
}

#[test]
fn long_ranges_are_blitted_in_parts_and_only_their_edges_go_to_a_kernel() {
    const GIB: usize = 1 << 30;
    let plan = transfer::copy(5, 1, 2 * GIB + 9);
    let [first, second, third, TransferStep::Tile(head), TransferStep::Tile(tail)] = plan[..]
    else {
        panic!("{plan:?}")
    };
    let part = |at, bytes| TransferStep::Copy { from: 8 + at, to: 4 + at, bytes };
    assert_eq!([first, second, third], [part(0, GIB), part(GIB, GIB), part(2 * GIB, 4)]);
    assert_eq!((head.from, head.to, head.width), (5, 1, 3));
    assert_eq!((tail.from, tail.to, tail.width), (2 * GIB + 12, 2 * GIB + 8, 2));
    assert_eq!(transfer::fill(&[7], 4, 8)[..], [TransferStep::Fill { to: 4, bytes: 8, value: 7 }]);
}

#[test]
fn the_grid_of_a_tile_stays_within_32_bits() {
    for (width, rows) in [(1 << 40, 1), (1, 1 << 40), (4, 1 << 38), (1 << 20, 1 << 20), (3, 3)] {
        let tiling = Tile { from: 0, to: 0, from_pitch: 0, to_pitch: width, width, rows }.tiling();
        let threads: usize = tiling.blocks.iter().chain(&tiling.block).product();
        assert!((1..=u32::MAX as usize).contains(&threads), "{width} by {rows}");
        assert_eq!(tiling.by_words, width % 4 == 0);
    }
}

#[test]
fn a_bell_rings_once_the_word_shows_its_value_or_at_a_fault() {
    let (ledger, rung) = (Arc::new(Ledger::default()), Arc::new(AtomicU64::new(0)));
    let (seen, sum) = (ledger.clone(), rung.clone());
    let bell = Bell::new(move |value| {
        assert!(seen.word().is_some_and(|word| word.has_reached(value)) || value == 400);
        sum.fetch_add(value, SeqCst);
    });
    let numbers = [1, 20, 300, 400].map(|value| ledger.open(value));
    [400, 20, 1].into_iter().for_each(|value| assert!(ledger.notify(value, &bell)));
    let end = |at: usize, outcome| {
        ledger.end(numbers[at], outcome, || panic!("no batch is open"));
        rung.swap(0, SeqCst)
    };
    assert_eq!((end(1, Ok(Duration::ZERO)), end(0, Ok(Duration::ZERO))), (0, 21));
    assert!(ledger.notify(20, &bell) && rung.swap(0, SeqCst) == 20);
    assert_eq!(end(2, Err(Error::new(Driver, ""))), 400);
    assert_eq!(end(3, Ok(Duration::ZERO)), 400, "its retirement is news too");
}

#[test]
fn a_fatal_code_outranks_an_earlier_fault() {
    let ledger = Ledger::default();
    for (value, kind) in [(1, Driver), (2, DeviceLost), (3, OutOfMemory)] {
        ledger.end(ledger.open(value), Err(Error::new(kind, "")), || ());
    }
    let fault = ledger.query().fault.map(|(from, error)| (from, error.kind()));
    assert_eq!(fault, Some((1, DeviceLost)));
}
