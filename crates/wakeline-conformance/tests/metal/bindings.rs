//! The rule for WGSL's bindings, over every small layout. The model shows what each slot is given.

use wakeline::ErrorKind::*;
use wakeline::{ArgList, Grid, Result, Source, Uniform, Value, block_on};

use super::{Rig, fails};

#[derive(Clone, Copy, Debug, PartialEq)]
enum At {
    Nothing,
    Buffer { used: bool },
    Uniform { used: bool },
}

impl At {
    fn is_used(self) -> bool {
        matches!(self, Self::Buffer { used: true } | Self::Uniform { used: true })
    }
}

/// The bindings that take the buffers, and those that take the scalars.
type Takers = (Vec<usize>, Vec<usize>);

/// What `layout` may be called with, in the order in which the documentation tries it.
fn calls(layout: &[At]) -> Vec<Takers> {
    let all =
        |is: &dyn Fn(At) -> bool| Vec::from_iter((0..layout.len()).filter(|at| is(layout[*at])));
    let used =
        (all(&|it| it == At::Buffer { used: true }), all(&|it| it == At::Uniform { used: true }));
    let declared =
        (all(&|it| matches!(it, At::Buffer { .. })), all(&|it| matches!(it, At::Uniform { .. })));
    // By number: argument `n` among the buffers is binding `n`, and the uniform follows.
    let after = used.0.last().map_or(0, |last| last + 1);
    let numbered = match used.1[..] {
        [] => Some((Vec::from_iter(0..after), vec![])),
        [uniform] if uniform >= after => Some((Vec::from_iter(0..uniform), vec![uniform])),
        _ => None,
    };
    numbered.into_iter().chain([used, declared]).collect()
}

fn wgsl(layout: &[At]) -> String {
    let (mut text, mut body) = (String::new(), String::new());
    for (at, it) in layout.iter().enumerate().filter(|(_, it)| **it != At::Nothing) {
        let space = if matches!(it, At::Buffer { .. }) { "storage" } else { "uniform" };
        text += &format!("@group(0) @binding({at}) var<{space}> v{at}: u32;");
        body += &if it.is_used() { format!("_ = v{at};") } else { String::new() };
    }
    format!("{text} @compute @workgroup_size(1) fn k() {{ {body} }}")
}

#[test]
fn every_call_of_every_layout_of_four_bindings_follows_the_rule() -> Result<()> {
    let (rig, mut ambiguous) = (Rig::new()?, 0);
    let kinds = [true, false].map(|used| [At::Buffer { used }, At::Uniform { used }]);
    let kinds = [kinds.as_flattened(), &[At::Nothing]].concat();
    // Buffer `n` holds 10 + n, and scalar `n` is 20 + n.
    let buffers = Result::<Vec<_>>::from_iter((10..14u32).map(|it| rig.stream.upload(&[it])))?;
    for number in 0..5usize.pow(4) {
        let layout = [0, 1, 2, 3].map(|digit| kinds[number / 5usize.pow(digit) % 5]);
        let k = block_on(rig.device.build(Source::new().wgsl(wgsl(&layout))))?.kernel("k")?;
        for counts in (0..=4).flat_map(|buffers| (0..=4).map(move |scalars| (buffers, scalars))) {
            let mut args = ArgList::new();
            (0..counts.1).for_each(|n| _ = args.push(20 + n as u32));
            buffers[..counts.0].iter().for_each(|buffer| _ = args.push(buffer));
            // SAFETY: the model runs no kernel.
            let launched = unsafe { rig.stream.launch(&k, Grid::linear(1), args) };
            let meaning = |(buffers, scalars): &Takers| -> Vec<_> {
                let all = buffers.iter().zip(10u8..).chain(scalars.iter().zip(20..));
                all.filter(|(at, _)| layout[**at].is_used()).map(|(_, given)| given).collect()
            };
            let fitting =
                calls(&layout).into_iter().filter(|it| (it.0.len(), it.1.len()) == counts);
            let meanings = Vec::from_iter(fitting.map(|it| meaning(&it)));
            assert_eq!(launched.is_ok(), !meanings.is_empty(), "{layout:?} with {counts:?}");
            let Some(first) = meanings.first() else { continue };
            ambiguous += usize::from(meanings.iter().any(|other| other != first));
            rig.stream.record().wait()?;
            let (binds, _) = rig.gpu().launches.remove(0);
            let given = Vec::from_iter(binds.iter().map(|(_, bytes)| bytes[0]));
            assert_eq!(&given, first, "{layout:?} with {counts:?}");
        }
    }
    assert!(ambiguous > 0, "no call had two meanings");
    Ok(())
}

#[test]
fn a_uniform_too_large_for_a_value_comes_from_a_buffer() -> Result<()> {
    let rig = Rig::new()?;
    let text = "@group(0) @binding(0) var<uniform> table: array<vec4u, 256>;
        @group(1) @binding(0) var<uniform> n: u32;
        @compute @workgroup_size(1) fn k() { _ = table[n]; }";
    let k = block_on(rig.device.build(Source::new().wgsl(text)))?.kernel("k")?;
    let (stream, one) = (&rig.stream, Grid::linear(1));
    let table = stream.upload(&Vec::from_iter(0..2000u32))?;
    // SAFETY: the model runs no kernel.
    unsafe {
        let by_value = stream.launch(&k, one, (Value([0u32; 1024]), 3u32));
        fails(by_value, InvalidInput, &["\"table\"", "setBytes", "Uniform(&buffer)"]);
        stream.launch(&k, one, (Uniform(table.slice(64..)?), 3u32))?;
    }
    stream.record().wait()?;
    let (binds, _) = rig.gpu().launches.remove(0);
    assert_eq!(Vec::from_iter(binds.iter().map(|(at, bytes)| (*at, bytes[0]))), [(0, 64), (1, 3)]);
    Ok(())
}
