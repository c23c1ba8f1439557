//! Edits a user's SPIR-V module before the driver gets it: the values of its specialisation constants,
//! and the places of its bindings.

use std::collections::{BTreeMap, HashMap};

use half::f16;
use spirv::{Decoration, Op};

use super::spirv::text;
use super::undecorate::{HEADER, instructions};
use crate::Result;
use crate::common::wgsl::constants::{self, Constant, Defines, Kind};

/// `words` with the values of `defines` for the defaults of their constants, so that the workgroup size
/// and the lengths of arrays can be read from them. Every instruction is whole.
pub(super) fn specialise(words: &[u32], defines: &Defines) -> Result<Vec<u32>> {
    let (mut names, mut ids, mut kinds) = (HashMap::new(), BTreeMap::new(), HashMap::new());
    for (op, whole) in instructions(words) {
        match (op, &whole[1..]) {
            (Some(Op::Name), [of, name @ ..]) => _ = names.insert(*of, name),
            (Some(Op::Decorate), &[of, what, id]) if what == Decoration::SpecId as u32 => {
                ids.insert(of, id);
            }
            (Some(Op::TypeBool), &[ty]) => _ = kinds.insert(ty, Kind::Bool),
            (Some(Op::TypeInt), &[ty, bits @ 1..=64, 0]) => {
                kinds.insert(ty, Kind::Unsigned(bits));
            }
            (Some(Op::TypeInt), &[ty, bits @ 1..=64, _]) => {
                _ = kinds.insert(ty, Kind::Signed(bits))
            }
            (Some(Op::TypeFloat), &[ty, bits]) => _ = kinds.insert(ty, Kind::Float(bits)),
            _ => {}
        }
    }
    // Several constants may have one id, and the name of any stands for all. That is how GLSL gives a
    // name to `local_size_x_id`.
    let mut names_by_id = HashMap::<u32, Vec<String>>::new();
    for (of, id) in &ids {
        names_by_id.entry(*id).or_default().extend(names.get(of).map(|name| text(name)));
    }
    let mut new = words[..HEADER].to_vec();
    for (op, whole) in instructions(words) {
        let start = new.len();
        new.extend(whole);
        let (
            Some(Op::SpecConstant | Op::SpecConstantTrue | Op::SpecConstantFalse),
            [head, ty, result, literal @ ..],
        ) = (op, &mut new[start..])
        else {
            continue;
        };
        let (Some(id), Some(kind)) = (ids.get(result), kinds.get(ty)) else { continue };
        let names = Vec::from_iter(names_by_id[id].iter().map(String::as_str));
        let found = constants::find(defines, "specialisation constant", (&names, Some(*id)), *kind);
        let bits = match (found?, kind) {
            (None, _) => continue,
            // A narrow integer is extended by its sign to a whole word.
            (Some(Constant::Integer(whole)), _) => whole as u64,
            (Some(Constant::Float(real)), Kind::Float(16)) => f16::from_f64(real).to_bits().into(),
            (Some(Constant::Float(real)), Kind::Float(32)) => (real as f32).to_bits().into(),
            (Some(Constant::Float(real)), _) => real.to_bits(),
        };
        literal.iter_mut().zip([bits, bits >> 32]).for_each(|(word, part)| *word = part as u32);
        if *kind == Kind::Bool {
            let op = if bits == 0 { Op::SpecConstantFalse } else { Op::SpecConstantTrue };
            *head = *head & !0xffff | op as u32;
        }
    }
    Ok(new)
}

/// `words` with each of these variables in descriptor set 0, at the slot that it is given.
pub(super) fn rebind(words: &[u32], slots: &HashMap<u32, u32>) -> Vec<u32> {
    let mut new = words[..HEADER].to_vec();
    for (op, whole) in instructions(words) {
        let start = new.len();
        new.extend(whole);
        if let (Some(Op::Decorate), [_, of, what, value]) = (op, &mut new[start..])
            && let Some(slot) = slots.get(of)
        {
            match Decoration::from_u32(*what) {
                Some(Decoration::DescriptorSet) => *value = 0,
                Some(Decoration::Binding) => *value = *slot,
                _ => {}
            }
        }
    }
    new
}
