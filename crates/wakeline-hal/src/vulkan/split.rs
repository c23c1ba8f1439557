//! Lets a WGSL kernel run a grid with more blocks than one dispatch may have.
//!
//! The grid is cut along its first side into *stretches*, with a dispatch for each. `vkCmdDispatchBase`
//! cannot do that, as its base counts against the same limit. So a variant of the kernel adds push
//! constants to the built-in values that would tell one stretch from the whole grid.

use spirv::{BuiltIn, Decoration, Op, StorageClass};

use super::undecorate::{HEADER, instructions};

/// The built-in values that are corrected, in the order of their [`Corrections`].
const BUILT_INS: [BuiltIn; 3] =
    [BuiltIn::GlobalInvocationId, BuiltIn::WorkgroupId, BuiltIn::NumWorkgroups];

/// The push constants: three vectors, each padded to four words.
pub(super) type Corrections = [[u32; 4]; 3];

/// Cuts `blocks` of `width` threads into stretches of at most `most`. Gives the length of each, with its
/// push constants. The count of threads has 32 bits.
pub(super) fn stretches(
    blocks: u32,
    width: u32,
    most: u32,
) -> impl Iterator<Item = (u32, Corrections)> {
    (0..blocks).step_by(most as usize).map(move |first| {
        let count = most.min(blocks - first);
        (count, [first * width, first, blocks - count].map(|x| [x, 0, 0, 0]))
    })
}

/// `words` with the corrections. They are naga's, which loads a built-in value only as a whole, and they
/// have no push constants yet.
pub(super) fn corrected(words: &[u32]) -> Vec<u32> {
    let (mut variables, mut vector) = ([None; 3], None);
    for (op, whole) in instructions(words) {
        match (op, &whole[1..]) {
            (Some(Op::Decorate), &[id, what, which]) if what == Decoration::BuiltIn as u32 => {
                let place = BUILT_INS.iter().position(|it| *it as u32 == which);
                place.inspect(|place| variables[*place] = Some(id));
            }
            (Some(Op::Load), &[ty, _, from, ..]) if variables.contains(&Some(from)) => {
                vector = Some(ty);
            }
            _ => {}
        }
    }
    let Some(vector) = vector else { return words.to_vec() };

    // The header's fourth word is the first id that is free.
    let (mut new, mut ids) = (words[..HEADER].to_vec(), words[3]..);
    let mut fresh = || [(); 3].map(|()| ids.next().expect("the range has no end"));
    let ([block, pointer, constants], class) = (fresh(), StorageClass::PushConstant as u32);
    let (mut is_decorated, mut is_declared) = (false, false);
    for (op, whole) in instructions(words) {
        let mut emit = |op: Op, operands: &[u32]| {
            new.push((operands.len() as u32 + 1) << 16 | op as u32);
            new.extend(operands);
        };
        match (op, &whole[1..]) {
            (Some(Op::Decorate), _) if !std::mem::replace(&mut is_decorated, true) => {
                emit(Op::Decorate, &[block, Decoration::Block as u32]);
                for place in 0..3 {
                    emit(
                        Op::MemberDecorate,
                        &[block, place, Decoration::Offset as u32, 16 * place],
                    );
                }
            }
            (Some(Op::Function), _) if !std::mem::replace(&mut is_declared, true) => {
                emit(Op::TypeStruct, &[block, vector, vector, vector]);
                emit(Op::TypePointer, &[pointer, class, block]);
                emit(Op::Variable, &[pointer, constants, class]);
            }
            (Some(Op::Load), &[_, result, from, ..]) => {
                if let Some(place) = variables.iter().position(|it| *it == Some(from)) {
                    let [own, all, correction] = fresh();
                    emit(Op::Load, &[vector, own, from]);
                    emit(Op::Load, &[block, all, constants]);
                    emit(Op::CompositeExtract, &[vector, correction, all, place as u32]);
                    emit(Op::IAdd, &[vector, result, own, correction]);
                    continue;
                }
            }
            _ => {}
        }
        new.extend(whole);
    }
    new[3] = ids.start;
    new
}
