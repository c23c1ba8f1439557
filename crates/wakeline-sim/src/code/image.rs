//! Finds the kernels and variables in PTX, a cubin or an AMD code object, from the real compilers or from ours.

use std::ffi::CStr;

use object::LittleEndian as LE;
use object::read::elf::{ElfFile64, SectionHeader};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use rmpv::Value;

use super::{Entry, regex, without_comments};
use crate::vendor::{Api, Code, GFX, INVALID_IMAGE, NO_BINARY_FOR_GPU, SM};

pub const EM_AMDGPU: u16 = 224;
pub const NT_AMDGPU_METADATA: u32 = 32;
const EM_CUDA: u16 = 190;
const ELF: &[u8] = b"\x7fELF";
const INVALID_PTX: Code = 218;
const UNSUPPORTED_PTX_VERSION: Code = 222;

/// An error comes with its log.
type Found = Result<Vec<Entry>, (Code, String)>;

/// The newest PTX that a driver of this version loads.
pub fn newest_ptx(cuda: i32) -> (i32, i32) {
    let (major, minor) = (cuda / 1000 - 4, cuda % 1000 / 10);
    (major, if major == 8 && minor > 5 { minor - 1 } else { minor })
}

/// The whole image. The drivers take no length, and so must trust its header.
///
/// # Safety
/// `start` is the start of a whole ELF file or of text that ends in NUL.
pub unsafe fn extent<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: an ELF header holds a NUL too, and its tables are the last things in the file.
    unsafe {
        let text = CStr::from_ptr(start.cast()).to_bytes();
        if !text.starts_with(ELF) {
            return text;
        }
        let table_end = |offset: usize, sizes: usize| {
            let [size, count] = start.add(sizes).cast::<[u16; 2]>().read_unaligned();
            start.add(offset).cast::<usize>().read_unaligned()
                + usize::from(size) * usize::from(count)
        };
        std::slice::from_raw_parts(start, table_end(32, 54).max(table_end(40, 58)))
    }
}

pub fn entries(bytes: &[u8], api: Api, ordinal: usize, cuda: i32) -> Found {
    if api == Api::Cuda && !bytes.starts_with(ELF) {
        return ptx(&String::from_utf8_lossy(bytes), SM[ordinal], cuda);
    }
    // The parser wants aligned headers.
    let words: Vec<u64> = bytemuck::pod_collect_to_vec(bytes);
    let file = ElfFile64::<LE>::parse(bytemuck::cast_slice(&words)).ok();
    let found = file.and_then(|file| match (api, u16::from_le_bytes([bytes[18], bytes[19]])) {
        (Api::Cuda, EM_CUDA) => cubin(&file, bytes, SM[ordinal]),
        (Api::Hip, EM_AMDGPU) => code_object(&file, GFX[ordinal]),
        _ => None,
    });
    match found {
        Some((entries, true)) => Ok(entries),
        Some(_) => Err((NO_BINARY_FOR_GPU, String::new())),
        None => Err((INVALID_IMAGE, String::new())),
    }
}

/// The first contents of the variable whose symbol is `name`, in an image that has loaded.
pub fn variable(image: &[u8], name: &str) -> Option<Vec<u8>> {
    let (size, mut bytes) = if image.starts_with(ELF) {
        let words: Vec<u64> = bytemuck::pod_collect_to_vec(image);
        let file = ElfFile64::<LE>::parse(bytemuck::cast_slice(&words)).ok()?;
        let is_it = |symbol: &object::read::elf::ElfSymbol64<LE>| {
            symbol.name() == Ok(name) && symbol.kind() != SymbolKind::Text
        };
        let symbol = file.symbols().find(is_it)?;
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        let first = section.data_range(symbol.address(), symbol.size()).ok()?;
        (symbol.size() as usize, first.unwrap_or_default().to_vec())
    } else {
        let head = r"\.(?:const|global)\s[^;(]*?\.[bsuf](\d+)\s+([\w$]+)(?:\[(\d+)\])?\s*(?:=\s*\{([^}]*)\})?[^;]*;";
        let text = String::from_utf8_lossy(image);
        let found = regex(head).captures_iter(&text).find(|found| &found[2] == name)?;
        let number =
            |part| found.get(part).and_then(|part| part.as_str().parse().ok()).unwrap_or(1usize);
        let first = found.get(4).map_or("", |it| it.as_str()).split(',');
        (number(1) / 8 * number(3), first.filter_map(|byte| byte.trim().parse().ok()).collect())
    };
    bytes.resize(size, 0);
    Some(bytes)
}

fn ptx(text: &str, sm: u32, cuda: i32) -> Found {
    let text = without_comments(text);
    let refuse = |code, why: &str| {
        Err((code, format!("ptxas application ptx input, line 1; fatal   : {why}")))
    };
    let header =
        regex(r"^\s*\.version\s+(\d\d?)\.(\d\d?)\s+\.target\s+sm_(\d{2,3})").captures(&text);
    let Some(header) = header else {
        return refuse(INVALID_PTX, "Missing .version directive at start of file");
    };
    let [major, minor, target] = [1, 2, 3].map(|part| header[part].parse().unwrap_or(0));
    if (major, minor) > newest_ptx(cuda) {
        return refuse(UNSUPPORTED_PTX_VERSION, &format!("Unsupported .version {major}.{minor}"));
    } else if target as u32 > sm {
        return refuse(INVALID_PTX, "SM version specified by .target is higher than the device's");
    }
    let parameter = regex(r"\.param[^,]*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?");
    let size = |found: regex_lite::Captures| {
        let number = |part| found.get(part).and_then(|part| part.as_str().parse().ok());
        number(1).unwrap_or(0usize) / 8 * number(2).unwrap_or(1)
    };
    let entry = |found: regex_lite::Captures| {
        let parameters = found.get(2).map_or("", |list| list.as_str());
        Entry {
            name: found[1].into(),
            sizes: parameter.captures_iter(parameters).map(size).collect(),
        }
    };
    Ok(regex(r"\.entry\s+([\w$]+)\s*(\([^)]*\))?").captures_iter(&text).map(entry).collect())
}

/// Gives the kernels, and whether the device can run them.
fn cubin(file: &ElfFile64<LE>, bytes: &[u8], sm: u32) -> Option<(Vec<Entry>, bool)> {
    const SIZED: u8 = 4;
    const PARAMETER: u8 = 0x17;
    let mut entries = Vec::new();
    for section in file.sections() {
        let Some(name) = section.name().ok()?.strip_prefix(".nv.info.") else { continue };
        let (mut rest, mut parameters) = (section.data().ok()?, Vec::new());
        while let [format, attribute, low, high, tail @ ..] = rest {
            let len = if *format == SIZED { u16::from_le_bytes([*low, *high]) } else { 0 };
            let value;
            (value, rest) = tail.split_at_checked(len.into())?;
            if *attribute == PARAMETER {
                let halves: [u16; 6] = bytemuck::try_pod_read_unaligned(value).ok()?;
                parameters.push((halves[2], usize::from(halves[5] >> 2)));
            }
        }
        parameters.sort_unstable();
        let sizes = parameters.into_iter().map(|(_, size)| size).collect();
        entries.push(Entry { name: name.into(), sizes });
    }
    // Version 8 of the format moved the architecture to the second byte of the flags.
    let target = u32::from(bytes[if bytes[8] >= 8 { 49 } else { 48 }]);
    Some((entries, target / 10 == sm / 10 && target <= sm))
}

/// Gives the kernels, and whether the device can run them.
fn code_object(file: &ElfFile64<LE>, gfx: &str) -> Option<(Vec<Entry>, bool)> {
    let section = file.section_by_name(".note")?;
    let mut notes = section.elf_section_header().notes(LE, file.data()).ok()??;
    let note = notes.find_map(|note| note.ok().filter(|note| note.name() == b"AMDGPU"))?;
    let metadata = rmpv::decode::read_value(&mut note.desc()).ok()?;
    let entry = |kernel: &Value| {
        let is_stated = |argument: &&Value| {
            argument[".value_kind"].as_str().is_some_and(|kind| !kind.starts_with("hidden_"))
        };
        let stated = kernel[".args"].as_array().into_iter().flatten().filter(is_stated);
        let sizes = stated.map(|argument| Some(argument[".size"].as_u64()? as usize));
        Some(Entry { name: kernel[".name"].as_str()?.into(), sizes: sizes.collect::<Option<_>>()? })
    };
    let entries = metadata["amdhsa.kernels"].as_array()?.iter().map(entry);
    let target = metadata["amdhsa.target"].as_str()?.rsplit_once("--")?.1;
    let fits = target.split(':').all(|part| gfx.split(':').any(|own| own == part));
    Some((entries.collect::<Option<_>>()?, fits))
}
