//! What a module is loaded from, and the kernels in it, for drivers that do not list them.

use std::collections::BTreeMap;
use std::ffi::c_void;

use object::read::elf::{ElfFile64, SectionHeader};
use object::{LittleEndian, Object, ObjectSymbol, SymbolFlags};
use rmpv::Value;

use super::names::{self, Names};
use crate::{Number, Parameter};

/// The bit of `st_other` that marks a kernel in a cubin.
const CUDA_ENTRY: u8 = 0x10;
/// The note that describes the kernels of an AMD code object, in MessagePack.
const AMD_METADATA: (&[u8], u32) = (b"AMDGPU", 32);

/// Each kernel's symbol, with its parameters if the image tells.
pub(super) type Entries = BTreeMap<String, Option<Vec<Parameter>>>;

/// PTX or a binary, aligned and terminated as the drivers need.
#[derive(Default)]
pub(super) struct Image {
    words: Vec<u64>,
    /// Its bytes, without the padding.
    length: usize,
    pub names: Names,
    /// The PTX that a binary was made from, which also tells the parameters.
    pub ptx: Option<String>,
}

/// A string that a driver has written into `bytes`.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).trim().into()
}

impl Image {
    pub fn new(bytes: &[u8]) -> Self {
        let (bytes, names) = names::split(bytes);
        let mut words = vec![0; bytes.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { words, length: bytes.len(), names, ptx: None }
    }

    /// What [`new`](Self::new) makes the same image from.
    pub fn saved(&self) -> Vec<u8> {
        names::append(&bytemuck::cast_slice(&self.words)[..self.length], &self.names)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }

    /// The kernels of the PTX that it is or was made from. A binary alone has none.
    pub fn ptx_entries(&self) -> Entries {
        ptx_entries(self.ptx.as_ref().unwrap_or(&text(bytemuck::cast_slice(&self.words))))
    }

    /// Bundles and fat binaries are searched for the ELF files in them, so some of the kernels may
    /// be of another architecture, and those in compressed parts are missed.
    pub fn entries(&self) -> Entries {
        if self.ptx.is_some() {
            return self.ptx_entries();
        }
        let bytes: &[u8] = bytemuck::cast_slice(&self.words);
        let starts =
            (0..bytes.len()).filter(|start| bytes[*start..].starts_with(&object::elf::ELFMAG));
        let files = starts.flat_map(|start| ElfFile64::<LittleEndian>::parse(&bytes[start..]));
        let mut entries = Entries::new();
        for file in files {
            entries.extend(cuda_entries(&file));
            entries.extend(amd_entries(&file).into_iter().flatten());
        }
        if entries.is_empty() { self.ptx_entries() } else { entries }
    }
}

/// A parameter of this size. Neither the driver nor PTX tells a pointer from an integer.
pub(super) fn sized(size: usize, number: Option<Number>) -> Parameter {
    match size == size_of::<usize>() && number != Some(Number::Float) {
        true => Parameter::Pointer(number),
        false => Parameter::Scalar(Some(size), number),
    }
}

/// The better of two lists of a kernel's parameters. What was `read` from the image tells more than the
/// sizes that the driver has `told`, but is dropped if it contradicts them.
pub(super) fn better(
    read: Option<Vec<Parameter>>,
    told: Option<Vec<Parameter>>,
) -> Option<Vec<Parameter>> {
    let size = |param: &Parameter| match param {
        Parameter::Scalar(size, _) => *size,
        _ => Some(size_of::<usize>()),
    };
    let agrees = |read: &Vec<_>| {
        told.as_ref().is_none_or(|told| told.iter().map(size).eq(read.iter().map(size)))
    };
    read.filter(agrees).or(told)
}

fn ptx_entries(ptx: &str) -> Entries {
    let lines: Vec<_> = ptx.lines().filter_map(|line| line.split("//").next()).collect();
    let entry = |rest: &str| {
        let head = rest.split('{').next()?;
        let name = head.split('(').next()?.split_whitespace().next()?;
        let list = head.split(['(', ')']).nth(1).unwrap_or_default();
        let params = list.split(',').filter(|param| !param.trim().is_empty());
        Some((name.into(), params.map(ptx_param).collect()))
    };
    lines.join("\n").split(".entry").skip(1).filter_map(entry).collect()
}

/// Reads a declaration such as `.param .u32 n` or `.param .align 4 .b8 triple[12]`.
fn ptx_param(declaration: &str) -> Option<Parameter> {
    let of_type = |word: &str| {
        let (letter, bits) = word.strip_prefix('.')?.split_at_checked(1)?;
        let number = match (letter, bits) {
            // Recent compilers declare all as plain bits. Those of a 16-bit float come in an integer.
            ("b", _) | ("f", "16") => None,
            ("f", _) => Some(Number::Float),
            ("s" | "u", _) => Some(Number::Integer),
            _ => return None,
        };
        Some((bits.parse::<usize>().ok()?, number))
    };
    let (bits, number) = declaration.split_whitespace().find_map(of_type)?;
    let count = declaration.split(['[', ']']).nth(1).map_or(Ok(1), |count| count.trim().parse());
    let count = count.ok()?;
    Some(sized((bits / 8).checked_mul(count)?, number.filter(|_| count == 1)))
}

fn cuda_entries(file: &ElfFile64<'_, LittleEndian>) -> Entries {
    let kernels = file.symbols().filter(|symbol| {
        matches!(symbol.flags(), SymbolFlags::Elf { st_other, .. } if st_other.0 & CUDA_ENTRY != 0)
    });
    kernels.filter_map(|symbol| Some((symbol.name().ok()?.into(), None))).collect()
}

fn amd_entries(file: &ElfFile64<'_, LittleEndian>) -> Option<Entries> {
    let sections = file.elf_section_table().iter();
    let notes = sections.filter_map(|section| section.notes(LittleEndian, file.data()).ok()?);
    let mut notes = notes.flat_map(|notes| notes.map_while(Result::ok));
    let note = notes.find(|note| (note.name(), note.n_type(LittleEndian).0) == AMD_METADATA)?;
    let metadata = rmpv::decode::read_value(&mut note.desc()).ok()?;
    let param = |arg: &Value| match arg[".value_kind"].as_str() {
        Some("global_buffer") => Some(Parameter::Buffer),
        Some("by_value") => {
            Some(Parameter::Scalar(arg[".size"].as_u64().map(|size| size as usize), None))
        }
        Some(hidden) if hidden.starts_with("hidden") => None,
        _ => Some(Parameter::Unknown),
    };
    let entry = |kernel: &Value| {
        let params = kernel[".args"].as_array().into_iter().flatten().filter_map(param).collect();
        Some((kernel[".name"].as_str()?.into(), Some(params)))
    };
    Some(metadata["amdhsa.kernels"].as_array()?.iter().filter_map(entry).collect())
}

/// The name of the plain C++ function whose symbol is `symbol`.
pub(super) fn unmangled(symbol: &str) -> Option<&str> {
    let rest = symbol.strip_prefix("_Z")?;
    let (length, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    rest.get(..length.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ptx_gives_its_entries_however_it_is_spaced() {
        let ptx = ".visible .entry one(\r\n.param .u32 n, // .entry no, (\r\n\
                   .param .u64 .ptr .align 1 x,\n.param .align 4 .b8 t [12], .param .f64 d,\
                   .param .b32 b\n)\n{}\n\
                   .func no(.param .u8 a) {}\n.entry\ttwo\n{ call no, (a); }\n\
                   .entry vague(.param .texref t) {}";
        let one = vec![
            Parameter::Scalar(Some(4), Some(Number::Integer)),
            Parameter::Pointer(Some(Number::Integer)),
            Parameter::Scalar(Some(12), None),
            Parameter::Scalar(Some(8), Some(Number::Float)),
            Parameter::Scalar(Some(4), None),
        ];
        let entries = [("one", Some(one)), ("two", Some(Vec::new())), ("vague", None)];
        assert_eq!(
            Image::new(ptx.as_bytes()).entries(),
            entries.map(|(name, params)| (name.into(), params)).into()
        );
    }

    #[test]
    fn a_damaged_binary_has_no_entries() {
        for length in 0..200 {
            let bytes: Vec<_> = b"\x7fELF\x02\x01\x01".iter().copied().chain(0..length).collect();
            assert!(Image::new(&bytes).entries().is_empty());
        }
    }

    #[test]
    fn only_plain_functions_are_unmangled() {
        assert_eq!(unmangled("_Z5scalejfPKfPf"), Some("scale"));
        for symbol in ["scale", "_ZN2ns5scaleEv", "_Z99short", "_Z"] {
            assert_eq!(unmangled(symbol), None, "{symbol}");
        }
    }
}
