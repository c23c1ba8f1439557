//! Refuses 64-bit atomics in workgroup memory, which a device may lack though it has them in
//! buffers, as on Intel's Mesa driver. SPIR-V has one capability for both.

use std::collections::HashSet;

use spirv::{Op, StorageClass};

use super::undecorate::instructions;
use crate::{Error, ErrorKind, Result, VulkanFeatures};

/// `words` are valid SPIR-V.
pub(super) fn check(words: &[u32], has: VulkanFeatures) -> Result<()> {
    if has.int64_atomics || !has.int64_buffer_atomics {
        return Ok(());
    }
    // The 64-bit integers, the types of workgroup pointers to them, and the values of those types.
    let [mut integers, mut types, mut pointers] = [(); 3].map(|()| HashSet::new());
    let is_atomic = |op: Op| (Op::AtomicLoad as u32..=Op::AtomicXor as u32).contains(&(op as u32));
    for (op, whole) in instructions(words) {
        let Some(op) = op else { continue };
        let target = match (op, &whole[1..]) {
            (Op::AtomicStore, [pointer, ..]) => Some(pointer),
            (_, [_, _, pointer, ..]) if is_atomic(op) => Some(pointer),
            _ => None,
        };
        if target.is_some_and(|pointer| pointers.contains(pointer)) {
            let why = "a 64-bit atomic in workgroup memory needs shaderSharedInt64Atomics, which \
                the device lacks";
            return Err(Error::new(ErrorKind::Build, why));
        }
        match (op, &whole[1..]) {
            (Op::TypeInt, [id, 64, ..]) => integers.insert(*id),
            (Op::TypePointer, [id, class, to]) if *class == StorageClass::Workgroup as u32 => {
                integers.contains(to) && types.insert(*id)
            }
            (_, [of, id, ..]) if types.contains(of) => pointers.insert(*id),
            _ => false,
        };
    }
    Ok(())
}
