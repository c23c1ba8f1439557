//! The simulated NVRTC and hiprtc. They keep each kernel's name and parameter sizes, and the variables, but
//! no code.

use std::ffi::CString;

use object::write::{Object, Symbol, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, SectionKind, SymbolFlags, SymbolKind, SymbolScope,
};
use rmpv::Value;

use super::declarations::{self, Entry, Variable};
use super::preprocess::Preprocessor;
use super::twins::Parameter;
use super::{image, regex};
use crate::vendor::{Api, Code, Result};

const INVALID_OPTION: Code = 5;
const COMPILATION: Code = 6;

#[derive(Default)]
pub struct Program {
    pub name: String,
    pub source: String,
    /// Each header's name and text.
    pub headers: Vec<(String, String)>,
    /// Each name that is to be instantiated, with its symbol once it is.
    pub names: Vec<(String, Option<CString>)>,
    pub log: String,
    pub output: Vec<u8>,
}

/// The architectures that the NVRTC of this CUDA version builds for.
pub fn architectures(cuda: i32) -> &'static [i32] {
    let all = &[50, 52, 60, 61, 70, 75, 80, 86, 87, 89, 90];
    if cuda >= 13000 { &all[5..] } else { all }
}

impl Program {
    pub fn compile(&mut self, api: Api, options: &[String], cuda: i32, gfx: &str) -> Result {
        let option = regex(r"^(?:-arch|--gpu-architecture|--offload-arch)=(.*)");
        let target = options.iter().find_map(|text| Some(option.captures(text)?[1].to_owned()));
        let (entries, variables) = self.declared(api, options).map_err(|log| {
            self.log = log;
            COMPILATION
        })?;
        self.output = match api {
            Api::Hip => code_object(&entries, &variables, target.as_deref().unwrap_or(gfx)),
            Api::Cuda => {
                let mut known = architectures(cuda).iter();
                let is_target = |sm: &&i32| {
                    let names = [format!("sm_{sm}"), format!("compute_{sm}")];
                    let is_own = |target: &str| **sm >= 90 && target == format!("sm_{sm}a");
                    target.as_ref().is_none_or(|target| names.contains(target) || is_own(target))
                };
                let Some(sm) = known.find(is_target) else {
                    self.log =
                        "nvrtc: error: invalid value for --gpu-architecture (-arch)\n".into();
                    return Err(INVALID_OPTION);
                };
                ptx(&entries, &variables, *sm, cuda).into_bytes()
            }
        };
        Ok(())
    }

    /// The kernels and the variables, or the log.
    fn declared(
        &mut self,
        api: Api,
        options: &[String],
    ) -> std::result::Result<(Vec<Entry>, Vec<Variable>), String> {
        let mut preprocessor = Preprocessor { headers: &self.headers, ..Preprocessor::default() };
        preprocessor.folders.extend(options.iter().filter_map(|option| option.strip_prefix("-I")));
        let own = if api == Api::Cuda {
            ["__CUDACC__", "__CUDACC_RTC__"]
        } else {
            ["__HIPCC__", "__HIPCC_RTC__"]
        };
        preprocessor.macros.extend(own.map(|name| (name.into(), "1".into())));
        for define in options.iter().filter_map(|option| option.strip_prefix("-D")) {
            let (name, value) = define.split_once('=').unwrap_or((define, "1"));
            preprocessor.macros.insert(name.trim().into(), value.into());
        }
        preprocessor.file(&self.name, &self.source).map_err(|(name, line, message)| match api {
            Api::Cuda => format!("{name}({line}): error: {message}\n"),
            Api::Hip => format!("{name}:{line}:1: error: {message}\n"),
        })?;
        let source = preprocessor.out;
        let mut entries = declarations::entries(&source)?;
        for (name, symbol) in &mut self.names {
            let entry = declarations::instance(&source, name)?;
            *symbol = CString::new(&*entry.name).ok();
            entries.retain(|known| known.name != entry.name);
            entries.push(entry);
        }
        Ok((entries, declarations::variables(&source)))
    }
}

fn ptx(entries: &[Entry], variables: &[Variable], sm: i32, cuda: i32) -> String {
    let (major, minor) = image::newest_ptx(cuda);
    let mut text = format!(".version {major}.{minor}\n.target sm_{sm}\n.address_size 64\n");
    for (name, bytes) in variables {
        let values = Vec::from_iter(bytes.iter().map(u8::to_string)).join(", ");
        text += &format!(".global .align 8 .b8 {name}[{}] = {{{values}}};\n", bytes.len());
    }
    for Entry { name, parameters } in entries {
        let declare = |(index, size): (usize, usize)| match size {
            1 | 2 | 4 | 8 => format!("\n\t.param .b{} {name}_param_{index}", size * 8),
            _ => format!("\n\t.param .align 4 .b8 {name}_param_{index}[{size}]"),
        };
        let sizes = parameters.iter().map(|parameter| parameter.size());
        let parameters = sizes.enumerate().map(declare).collect::<Vec<_>>().join(",");
        text += &format!("\n.visible .entry {name}({parameters}\n)\n{{\n\tret;\n}}\n");
    }
    text + "\0"
}

fn code_object(entries: &[Entry], variables: &[Variable], gfx: &str) -> Vec<u8> {
    let map = |pairs: Vec<(&str, Value)>| {
        pairs.into_iter().map(|(key, value)| (key.into(), value)).collect()
    };
    let argument = |size: usize, kind: &str| {
        Value::Map(map(vec![(".size", size.into()), (".value_kind", kind.into())]))
    };
    let kernel = |Entry { name, parameters }: &Entry| {
        let stated = parameters.iter().map(|parameter| match parameter {
            Parameter::Pointer => argument(8, "global_buffer"),
            Parameter::Bytes(size) => argument(*size, "by_value"),
        });
        let arguments = stated.chain([argument(4, "hidden_block_count_x")]).collect();
        Value::Map(map(vec![
            (".args", Value::Array(arguments)),
            (".name", name.as_str().into()),
            (".symbol", format!("{name}.kd").into()),
        ]))
    };
    let metadata = Value::Map(map(vec![
        ("amdhsa.kernels", Value::Array(entries.iter().map(kernel).collect())),
        ("amdhsa.target", format!("amdgcn-amd-amdhsa--{gfx}").into()),
    ]));
    let mut packed = Vec::new();
    rmpv::encode::write_value(&mut packed, &metadata).expect("a vector takes any write");
    let header = [7, packed.len() as u32, image::NT_AMDGPU_METADATA].map(u32::to_le_bytes);
    let mut note = [header.as_flattened(), b"AMDGPU\0\0", &packed].concat();
    note.resize(note.len().next_multiple_of(4), 0);
    // The writer has no AMD architecture, so the machine is set afterwards.
    let mut file = Object::new(BinaryFormat::Elf, Architecture::X86_64, Endianness::Little);
    let section = file.add_section(Vec::new(), b".note".into(), SectionKind::Note);
    file.append_section_data(section, &note, 4);
    let data = file.add_section(Vec::new(), b".data".into(), SectionKind::Data);
    for (name, bytes) in variables {
        let value = file.append_section_data(data, bytes, 8);
        file.add_symbol(Symbol {
            name: name.clone().into(),
            value,
            size: bytes.len() as u64,
            kind: SymbolKind::Data,
            scope: SymbolScope::Dynamic,
            weak: false,
            section: SymbolSection::Section(data),
            flags: SymbolFlags::None,
        });
    }
    let mut bytes = file.write().expect("the file is valid");
    bytes[18..20].copy_from_slice(&image::EM_AMDGPU.to_le_bytes());
    bytes
}
