//! The simulated NVRTC and hiprtc. They keep each kernel's name and parameter sizes, and no code.

use object::write::Object;
use object::{Architecture, BinaryFormat, Endianness, SectionKind};
use rmpv::Value;

use super::declarations::{self, Entry};
use super::twins::Parameter;
use super::{image, regex, without_comments};
use crate::vendor::{Api, Code, Result};

const INVALID_OPTION: Code = 5;
const COMPILATION: Code = 6;
/// The one name that is taken to be undeclared.
const UNDECLARED: &str = "no_such_name";

#[derive(Default)]
pub struct Program {
    pub name: String,
    pub source: String,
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
        let entries = self.entries(api).map_err(|log| {
            self.log = log;
            COMPILATION
        })?;
        self.output = match api {
            Api::Hip => code_object(&entries, target.as_deref().unwrap_or(gfx)),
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
                ptx(&entries, *sm, cuda).into_bytes()
            }
        };
        Ok(())
    }

    fn entries(&self, api: Api) -> std::result::Result<Vec<Entry>, String> {
        let (source, name) = (without_comments(&self.source), &self.name);
        match (source.lines().position(|line| line.contains(UNDECLARED)).map(|at| at + 1), api) {
            (Some(line), Api::Cuda) => {
                Err(format!("{name}({line}): error: identifier \"{UNDECLARED}\" is undefined\n"))
            }
            (Some(line), Api::Hip) => Err(format!(
                "{name}:{line}:1: error: use of undeclared identifier '{UNDECLARED}'\n"
            )),
            (None, _) => declarations::entries(&source),
        }
    }
}

fn ptx(entries: &[Entry], sm: i32, cuda: i32) -> String {
    let (major, minor) = image::newest_ptx(cuda);
    let mut text = format!(".version {major}.{minor}\n.target sm_{sm}\n.address_size 64\n");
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

fn code_object(entries: &[Entry], gfx: &str) -> Vec<u8> {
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
    let mut bytes = file.write().expect("the file is valid");
    bytes[18..20].copy_from_slice(&image::EM_AMDGPU.to_le_bytes());
    bytes
}
