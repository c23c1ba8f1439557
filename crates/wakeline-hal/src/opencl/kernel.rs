//! Builds programs, and asks their kernels what they take.

use std::collections::BTreeSet;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cl3::info_type::InfoType;
use cl3::kernel::*;
use cl3::program::{
    CL_PROGRAM_BUILD_LOG, build_program, create_program_with_source, get_program_build_info,
};
use smallvec::SmallVec;

use super::Context;
use super::handle::{Call, Owned};
use crate::support::sync::Mutex;
use crate::{Built, Code, Error, ErrorKind, KernelInfo, Language, NativeKernel, Parameter, Result};

/// The most bytes of arguments that every device takes.
const MAX_ARGUMENT: usize = 1024;

pub(super) struct ClKernel {
    /// Locked from the first argument being set until the launch has been queued.
    pub state: Mutex<KernelState>,
    /// The place of its `local` pointer among the parameters.
    pub local: Option<u32>,
    _context: Arc<Context>,
}

impl NativeKernel for ClKernel {}

pub(super) struct KernelState {
    pub kernel: Owned,
    /// What each parameter was last set to: a scalar's bytes, or a region's id, offset and length. The
    /// driver remembers arguments, so an unchanged one is not set again, which would cost about as much as
    /// the rest of our part in a launch.
    pub set: Vec<SmallVec<[u8; 32]>>,
    /// The block sizes that it has been launched with, each with the bit length of the longest side
    /// in threads. A driver may compile it anew for each.
    pub shapes: BTreeSet<([usize; 3], u32)>,
}

/// The option for the newest OpenCL C of a device with this `CL_DEVICE_VERSION`. With none, most
/// drivers compile 1.2 and PoCL 3.0.
pub(super) fn language(version: &str) -> &'static str {
    // Drivers add these to the options of every build. PoCL 7.1 fails if two name a language.
    let variables = [
        "POCL_EXTRA_BUILD_FLAGS",
        "AMD_OCL_BUILD_OPTIONS",
        "AMD_OCL_BUILD_OPTIONS_APPEND",
        "OCLGRIND_BUILD_OPTIONS",
    ];
    let chooses = |name| std::env::var(name).is_ok_and(|options| options.contains("-cl-std"));
    match version.trim_start_matches("OpenCL ").chars().next() {
        _ if variables.into_iter().any(chooses) => "",
        Some('3') => "-cl-std=CL3.0",
        Some('2') => "-cl-std=CL2.0",
        _ => "",
    }
}

pub(super) fn build(context: &Arc<Context>, source: &Code) -> Result<Built> {
    let code = source.form(Language::OpenCl).ok_or_else(|| source.lacks("opencl"))?;
    // The line's end keeps the text from being empty, which the driver reads as NUL-terminated.
    let text = format!("{}\n", String::from_utf8_lossy(code));
    let program = compile(context, &text, context.language).or_else(|error| {
        if context.language.is_empty() {
            return Err(error);
        }
        // Later versions have more built-in names and stricter pointers, so old source may need 1.2.
        compile(context, &text, "-cl-std=CL1.2").map_err(|_| error)
    })?;
    let kernels = create_kernels_in_program(program.raw()).call("clCreateKernelsInProgram")?;
    let kernels: Vec<_> = kernels.into_iter().map(Owned::kernel).collect();
    kernels.into_iter().map(|kernel| describe(context, kernel)).collect()
}

fn compile(context: &Context, text: &str, language: &str) -> Result<Owned> {
    let program = create_program_with_source(context.context.raw(), &[text]);
    let program = Owned::program(program.call("clCreateProgramWithSource")?);
    let options = CString::new(format!("-cl-kernel-arg-info {language}")).expect("it has no NUL");
    let built = build_program(program.raw(), &[context.device], &options, None, ptr::null_mut());
    built.call("clBuildProgram").map_err(|error| {
        let log = get_program_build_info(program.raw(), context.device, CL_PROGRAM_BUILD_LOG);
        let log = log.map(String::from).unwrap_or_default();
        error.then_as(
            ErrorKind::Build,
            format_args!("the OpenCL source did not compile:\n{}\ncause", log.trim()),
        )
    })?;
    Ok(program)
}

fn describe(context: &Arc<Context>, kernel: Owned) -> Result<(KernelInfo, Box<dyn NativeKernel>)> {
    let raw = kernel.raw();
    let about = |name| get_kernel_info(raw, name).call("clGetKernelInfo");
    let limit = |name| {
        get_kernel_work_group_info(raw, context.device, name).call("clGetKernelWorkGroupInfo")
    };
    let name = String::from(about(CL_KERNEL_FUNCTION_NAME)?);
    let max_threads = usize::from(limit(CL_KERNEL_WORK_GROUP_SIZE)?);
    let fixed_block = Vec::<usize>::from(limit(CL_KERNEL_COMPILE_WORK_GROUP_SIZE)?);
    let own_local = u64::from(limit(CL_KERNEL_LOCAL_MEM_SIZE)?) as usize;

    let (mut params, mut local) = (Vec::new(), None);
    for index in 0..u32::from(about(CL_KERNEL_NUM_ARGS)?) {
        let detail = |name| get_kernel_arg_info(raw, index, name).ok();
        match detail(CL_KERNEL_ARG_ADDRESS_QUALIFIER).map(u32::from) {
            Some(CL_KERNEL_ARG_ADDRESS_LOCAL) if local.replace(index).is_some() => {
                let message = format_args!(
                    "kernel {name:?} has two local pointers; split one into parts instead"
                );
                return Err(Error::new(ErrorKind::Build, message));
            }
            Some(CL_KERNEL_ARG_ADDRESS_LOCAL) => {}
            Some(CL_KERNEL_ARG_ADDRESS_PRIVATE) => {
                let size = detail(CL_KERNEL_ARG_TYPE_NAME).and_then(builtin_size);
                params.push(Parameter::Scalar(size.or_else(|| probe_size(raw, index))));
            }
            Some(_) => params.push(Parameter::Buffer),
            None => params.push(Parameter::Unknown),
        }
    }
    let info = KernelInfo {
        name,
        params: Some(params),
        max_threads,
        max_block: context.max_block,
        max_blocks: KernelInfo::MAX_BLOCKS,
        max_blocks_name: None,
        max_grid_threads: usize::MAX,
        linear_block: KernelInfo::LINEAR_BLOCK.min(max_threads).min(context.max_block[0]).max(1),
        fixed_block: <[usize; 3]>::try_from(fixed_block).ok().filter(|block| !block.contains(&0)),
        shared: (local.is_some().into(), context.local_memory.saturating_sub(own_local)),
    };
    Ok((
        info,
        Box::new(ClKernel {
            state: Mutex::new(KernelState { kernel, set: Vec::new(), shapes: BTreeSet::new() }),
            local,
            _context: context.clone(),
        }),
    ))
}

/// The size of a built-in scalar or vector type, from its name.
fn builtin_size(name: InfoType) -> Option<usize> {
    let name = String::from(name);
    let scalar = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let size = match scalar {
        "char" | "uchar" => 1,
        "short" | "ushort" | "half" => 2,
        "int" | "uint" | "float" => 4,
        "long" | "ulong" | "double" => 8,
        _ => return None,
    };
    match &name[scalar.len()..] {
        "" => Some(size),
        "2" => Some(size * 2),
        "3" | "4" => Some(size * 4),
        "8" => Some(size * 8),
        "16" => Some(size * 16),
        _ => None,
    }
}

/// The size of a struct or typedef, if the driver accepts exactly one. There is no query for it.
fn probe_size(kernel: *mut c_void, index: u32) -> Option<usize> {
    let zeros = [0u64; MAX_ARGUMENT / 8];
    let accepts = |size: &usize| {
        // SAFETY: nobody else has the kernel yet, and `zeros` is as long as any size tried.
        unsafe { set_kernel_arg(kernel, index, *size, zeros.as_ptr().cast()) }.is_ok()
    };
    let mut accepted = (1..=MAX_ARGUMENT).filter(accepts);
    accepted.next().filter(|_| accepted.next().is_none())
}
