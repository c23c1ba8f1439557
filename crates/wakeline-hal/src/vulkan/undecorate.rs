//! Takes the explicit layout off the types of a module that no buffer holds.
//!
//! naga gives every array and struct a layout, and Vulkan forbids one in workgroup memory
//! (`VUID-StandaloneSpirv-None-10684`). A type that a buffer holds too has to keep it.

use std::collections::{HashMap, HashSet};

use spirv::{Decoration, Op, StorageClass};

/// The words before the first instruction.
pub(super) const HEADER: usize = 5;

pub(super) fn instructions(words: &[u32]) -> impl Iterator<Item = (Option<Op>, &[u32])> {
    let mut rest = &words[HEADER..];
    std::iter::from_fn(move || rest.split_off(..(*rest.first()? >> 16) as usize))
        .map(|whole| (whole.first().and_then(|head| Op::from_u32(head & 0xffff)), whole))
}

/// `words` are naga's.
pub(super) fn undecorate(words: &[u32]) -> Vec<u32> {
    use StorageClass::{PushConstant, StorageBuffer, Uniform};
    let (mut parts, mut found) = (HashMap::new(), Vec::new());
    for (op, whole) in instructions(words) {
        match (op, &whole[1..]) {
            (Some(Op::TypeStruct), [id, members @ ..]) => _ = parts.insert(*id, members),
            (Some(Op::TypeArray | Op::TypeRuntimeArray), [id, element, ..]) => {
                parts.insert(*id, std::slice::from_ref(element));
            }
            (Some(Op::TypePointer), [_, class, target]) => {
                let class = StorageClass::from_u32(*class);
                if let Some(StorageBuffer | Uniform | PushConstant) = class {
                    found.push(*target);
                }
            }
            _ => {}
        }
    }
    let mut in_buffers = HashSet::new();
    while let Some(id) = found.pop() {
        if in_buffers.insert(id) {
            found.extend(parts.get(&id).copied().unwrap_or_default());
        }
    }
    let is_kept = |(op, whole): &(Option<Op>, &[u32])| match (op, &whole[1..]) {
        (Some(Op::Decorate), [id, what, ..]) | (Some(Op::MemberDecorate), [id, _, what, ..]) => {
            use Decoration::{ArrayStride, ColMajor, MatrixStride, Offset};
            let what = Decoration::from_u32(*what);
            in_buffers.contains(id)
                || !matches!(what, Some(ArrayStride | ColMajor | MatrixStride | Offset))
        }
        _ => true,
    };
    let kept = instructions(words).filter(is_kept).flat_map(|(_, whole)| whole);
    words[..HEADER].iter().chain(kept).copied().collect()
}
