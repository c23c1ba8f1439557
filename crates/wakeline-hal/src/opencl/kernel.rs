//! Builds programs, and asks their kernels what they take.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use cl3::kernel::*;
use cl3::program::{
    CL_PROGRAM_BUILD_LOG, build_program, create_program_with_source, get_program_build_info,
};
use smallvec::SmallVec;

use super::handle::{Call, Owned, up_to_nul};
use super::params::{self, Declared, Role};
use super::{Context, probe};
use crate::support::sync::Mutex;
use crate::{
    Built, Code, Error, ErrorKind, KernelInfo, Language, NativeKernel, Result, SharedMemory,
    SharedPointer,
};

pub(super) struct ClKernel {
    /// Locked from the first argument being set until the launch has been queued.
    pub state: Mutex<KernelState>,
    /// The places of its `local` pointers among the parameters.
    pub locals: Vec<u32>,
    _context: Arc<Context>,
}

impl NativeKernel for ClKernel {}

pub(super) struct KernelState {
    pub kernel: Owned,
    /// What each parameter was last set to: a scalar's bytes, or an allocation's id and a `cl_mem`. The
    /// driver remembers arguments, so an unchanged one is not set again, which would cost about as much as
    /// the rest of our part in a launch.
    pub set: Vec<SmallVec<[u8; 16]>>,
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
    let program = compile(context, source, "")?;
    let kernels = create_kernels_in_program(program.raw()).call("clCreateKernelsInProgram")?;
    let kernels: Vec<_> = kernels.into_iter().map(Owned::kernel).collect();
    let mut declared: Vec<_> = kernels.iter().map(params::declared).collect::<Result<_>>()?;
    probe::complete(context, &mut declared, |suffix| compile(context, source, suffix));
    let mut built = Built::default();
    for (kernel, declared) in kernels.into_iter().zip(declared) {
        let name =
            get_kernel_info(kernel.raw(), CL_KERNEL_FUNCTION_NAME).call("clGetKernelInfo")?;
        let name = up_to_nul(name);
        built.add(&name, describe(context, kernel, &name, declared))?;
    }
    Ok(built)
}

/// Compiles the source with `suffix` after it.
fn compile(context: &Context, source: &Code, suffix: &str) -> Result<Owned> {
    let code = source.form(Language::OpenCl).ok_or_else(|| source.lacks("opencl"))?;
    // The line's end keeps the text from being empty, which the driver reads as NUL-terminated.
    let text = format!("{}\n{suffix}", String::from_utf8_lossy(code));
    let flags = flags(source);
    let language = if flags.contains("-cl-std") { "" } else { context.language };
    compile_as(context, &text, &format!("{language}{flags}")).or_else(|error| {
        if language.is_empty() {
            return Err(error);
        }
        // Later versions have more built-in names and stricter pointers, so old source may need 1.2.
        compile_as(context, &text, &format!("-cl-std=CL1.2{flags}")).map_err(|_| error)
    })
}

/// The user's flags, each after a space.
///
/// The runtime has pasted in every header but one whose name takes a macro to work out. For that the
/// driver is given the folders too, unless they would need quotes, which each driver reads in its own way.
fn flags(source: &Code) -> String {
    let is_plain = |path: &&str| !path.contains(|c: char| c <= ' ' || "\"'".contains(c));
    let folders = source.include_dirs.iter().filter_map(|path| path.to_str()).filter(is_plain);
    let options = source.options("opencl").iter().map(|option| format!(" {option}"));
    options.chain(folders.map(|folder| format!(" -I {folder}"))).collect()
}

fn compile_as(context: &Context, text: &str, flags: &str) -> Result<Owned> {
    let program = create_program_with_source(context.context.raw(), &[text]);
    let program = Owned::program(program.call("clCreateProgramWithSource")?);
    let options = CString::new(format!("-cl-kernel-arg-info {flags}")).expect("it has no NUL");
    let built = build_program(program.raw(), &[context.device], &options, None, ptr::null_mut());
    built.call("clBuildProgram").map_err(|error| {
        let log = get_program_build_info(program.raw(), context.device, CL_PROGRAM_BUILD_LOG);
        let log = log.map(up_to_nul).unwrap_or_default();
        error.then_as(
            ErrorKind::Build,
            format_args!("the OpenCL source did not compile:\n{}\ncause", log.trim()),
        )
    })?;
    Ok(program)
}

fn describe(
    context: &Arc<Context>,
    kernel: Owned,
    name: &str,
    declared: Vec<Declared>,
) -> Result<(KernelInfo, Box<dyn NativeKernel>)> {
    let limit = |name| {
        let found = get_kernel_work_group_info(kernel.raw(), context.device, name);
        found.call("clGetKernelWorkGroupInfo")
    };
    let max_threads = usize::from(limit(CL_KERNEL_WORK_GROUP_SIZE)?);
    let fixed_block = Vec::<usize>::from(limit(CL_KERNEL_COMPILE_WORK_GROUP_SIZE)?);
    let own_local = u64::from(limit(CL_KERNEL_LOCAL_MEM_SIZE)?) as usize;

    let (mut params, mut declarations, mut pointers, mut locals) =
        <(Vec<_>, Vec<_>, Vec<_>, Vec<_>)>::default();
    for (place, Declared { role, declaration, .. }) in declared.into_iter().enumerate() {
        match role {
            Role::Argument(param) => {
                params.push(param);
                declarations.push(declaration);
            }
            Role::Local => {
                pointers.push(SharedPointer { declaration, place: Some(place) });
                locals.push(place as u32);
            }
            Role::Object => {
                let message = format_args!(
                    "kernel {name:?} takes `{declaration}`, but an argument is a buffer, a value \
                     or shared memory"
                );
                return Err(Error::new(ErrorKind::Build, message));
            }
        }
    }
    let most = context.local_memory.saturating_sub(own_local);
    let info = KernelInfo {
        name: name.into(),
        params: Some(params),
        declarations,
        max_threads,
        max_block: context.max_block,
        max_blocks: KernelInfo::MAX_BLOCKS,
        max_blocks_name: None,
        bindings: None,
        max_grid_threads: usize::MAX,
        linear_block: KernelInfo::LINEAR_BLOCK.min(max_threads).min(context.max_block[0]).max(1),
        fixed_block: <[usize; 3]>::try_from(fixed_block).ok().filter(|block| !block.contains(&0)),
        shared: SharedMemory { most, pointers: Some(pointers), grain: 1 },
    };
    Ok((
        info,
        Box::new(ClKernel {
            state: Mutex::new(KernelState { kernel, set: Vec::new(), shapes: BTreeSet::new() }),
            locals,
            _context: context.clone(),
        }),
    ))
}
