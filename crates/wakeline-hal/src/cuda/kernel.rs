//! Loads modules, and asks their kernels what they take.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::compile::compile;
use super::context::Context;
use super::image::{Entries, Image, better, sized, text, unmangled};
use super::names;
use super::sys::{self, Api, Bound, Constant, fetch};
use crate::common::exit;
use crate::{
    Built, Code, Error, ErrorKind, KernelInfo, Language, NativeKernel, NativeProgram, Parameter,
    RawBuffer, Result, SharedMemory,
};

const LOG_BYTES: usize = 64 << 10;

struct Module {
    raw: sys::Module,
    /// HIP may read it again when a kernel is first used.
    image: Image,
    context: Arc<Context>,
}

#[derive(Clone)]
pub(super) struct CudaKernel {
    pub function: sys::Function,
    _module: Arc<Module>,
}

impl NativeKernel for CudaKernel {}

/// Takes the first form that loads, starting with those that need the least work.
pub(super) fn build(context: &Arc<Context>, source: &Code) -> Result<Built> {
    use Language::*;
    let (_busy, driver) = (exit::Busy::enter()?, context.bind()?);
    let forms = context.api().pick(&[CudaBinary, Ptx, Cuda][..], &[HipBinary, Hip]);
    let mut failure: Option<Error> = None;
    for (form, code) in forms.iter().filter_map(|form| Some((*form, source.form(*form)?))) {
        let image = if matches!(form, Cuda | Hip) {
            compile(context, source, code)
        } else {
            Ok(Image::new(code))
        };
        // The lull covers each kernel's own loading too.
        let module = image.and_then(|image| {
            Ok((context.activity.lull(|| true)?, Module::load(context, &driver, image, form)?))
        });
        exit::watch();
        match module {
            Ok((_lull, module)) => {
                failure.inspect(|error| tracing::warn!(%error, "built the {form:?} form instead"));
                let mut built = Arc::new(module).kernels(&driver)?;
                // `Program::kernel` looks at these only for a name that is no kernel's.
                built.refused.extend(
                    source.instances.iter().map(|name| (name.clone(), no_instance(form, name))),
                );
                return Ok(built);
            }
            Err(error) if error.kind() != ErrorKind::Build => return Err(error),
            Err(error) => {
                let both =
                    |earlier| Error::new(ErrorKind::Build, format_args!("{earlier}\nand {error}"));
                failure = Some(failure.map_or_else(|| error.clone(), both));
            }
        }
    }
    Err(failure.unwrap_or_else(|| source.lacks(context.api().name())))
}

fn no_instance(form: Language, name: &str) -> Error {
    let why = match form {
        Language::Cuda | Language::Hip => "it is a variable",
        _ => "only the `Program::binary` of a source that instantiated a template knows it by name",
    };
    Error::invalid(format_args!("the {form:?} form has no kernel {name:?}: {why}"))
}

impl Module {
    fn load(context: &Arc<Context>, driver: &Bound, image: Image, form: Language) -> Result<Self> {
        let mut log = vec![0u8; LOG_BYTES];
        let mut options = [sys::JIT_LOG, sys::JIT_LOG_SIZE].map(|option| option.of(Api::Cuda));
        let mut values: [*mut c_void; 2] =
            [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES)];
        // SAFETY: the image is the compiler's, or the user has vouched for it. The log has room.
        let loaded = fetch(|module| unsafe {
            match driver.api {
                Api::Cuda => driver.cuda_module_load(
                    module,
                    image.as_ptr(),
                    2,
                    options.as_mut_ptr(),
                    values.as_mut_ptr(),
                ),
                Api::Hip => driver.hip_module_load(module, image.as_ptr()),
            }
        });
        let explain = |error: Error| match error.kind() {
            ErrorKind::DeviceLost | ErrorKind::OutOfMemory => error,
            _ => {
                let target = context.hardware.info.architecture.as_deref().unwrap_or("this GPU");
                let log = text(&log);
                error.then_as(
                    ErrorKind::Build,
                    format_args!("the {form:?} form did not load for {target}:\n{log}\ncause"),
                )
            }
        };
        Ok(Self { raw: loaded.map_err(explain)?, image, context: context.clone() })
    }

    /// From CUDA 12.4, the driver lists the kernels of any image.
    fn entries(&self, driver: &Bound) -> Result<Entries> {
        // SAFETY: the module is loaded, the list has room, and a name lives as long as its module.
        let listed = || unsafe {
            let count = fetch(|count| driver.function_count(count, self.raw))?;
            let mut functions = vec![sys::Function::default(); count as usize];
            if count > 0 {
                driver.list_functions(functions.as_mut_ptr(), count, self.raw).ok()?;
            }
            let mut of_ptx = self.image.ptx_entries();
            let entry = |function| {
                let name = fetch(|name| driver.function_name(name, function))?;
                let name = CStr::from_ptr(name).to_string_lossy();
                Ok((name.to_string(), of_ptx.remove(&*name).flatten()))
            };
            functions.into_iter().map(entry).collect::<Result<Entries>>()
        };
        match listed() {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Some(self.image.entries()).filter(|entries| !entries.is_empty()).ok_or_else(|| {
                    let why = "found no kernel: there is none, or the binary is compressed, and \
                               only CUDA 12.4 and later list the kernels of those";
                    Error::new(ErrorKind::Build, why)
                })
            }
            listed => listed,
        }
    }

    fn kernels(self: Arc<Self>, driver: &Bound) -> Result<Built> {
        let (entries, mut kernels) = (self.entries(driver)?, Vec::new());
        for (symbol, params) in &entries {
            let Ok(name) = CString::new(&**symbol) else { continue };
            // SAFETY: the module is loaded, and the name is terminated.
            let function = match fetch(|function| unsafe {
                driver.module_function(function, self.raw, name.as_ptr())
            }) {
                Err(error) if driver.is(&error, sys::NOT_FOUND) => continue,
                function => function?,
            };
            let info = self.describe(driver, function, symbol, params.clone())?;
            // A kernel that is not `extern "C"` also goes by its own name, if no other has that.
            let is_alone = |plain: &&str| {
                entries.keys().filter(|other| unmangled(other).unwrap_or(other) == *plain).count()
                    == 1
            };
            let instances = self.image.names.iter().filter(|(_, lowered)| *lowered == symbol);
            let mut names = BTreeSet::from_iter(instances.map(|(name, _)| &**name));
            names.extend(unmangled(symbol).filter(is_alone).into_iter().chain([&**symbol]));
            for name in names {
                let kernel: Box<dyn NativeKernel> =
                    Box::new(CudaKernel { function, _module: self.clone() });
                kernels.push((KernelInfo { name: name.into(), ..info.clone() }, kernel));
            }
        }
        Ok(Built { kernels, program: Some(Box::new(self)), ..Built::default() })
    }

    fn describe(
        &self,
        driver: &Bound,
        function: sys::Function,
        name: &str,
        params: Option<Vec<Parameter>>,
    ) -> Result<KernelInfo> {
        let (api, hardware) = (driver.api, &self.context.hardware);
        // SAFETY: the function is loaded, and the calls only write to the places given.
        unsafe {
            // Loading is lazy, and would otherwise make the first launch wait for the device.
            driver.function_load(function).if_supported()?;
            let attribute = |name: Constant| {
                fetch(|value| driver.function_attribute(value, name.of(api), function))
                    .map(|value| value as usize)
            };
            let max_threads = attribute(sys::KERNEL_MAX_THREADS)?;
            let shared = hardware.info.max_shared.saturating_sub(attribute(sys::KERNEL_SHARED)?);
            let best = fetch(|threads| match api {
                Api::Cuda => driver.cuda_best_block(&mut 0, threads, function, None, 0, 0),
                Api::Hip => driver.hip_best_block(&mut 0, threads, function, 0, 0),
            })?;
            if api == Api::Cuda {
                // More than 48 KiB has to be asked for.
                let attribute = sys::KERNEL_MAX_DYNAMIC_SHARED.of(api);
                driver.set_function_attribute(function, attribute, shared as c_int).ok()?;
            }
            Ok(KernelInfo {
                name: name.into(),
                params: better(params, sized_params(driver, function)?),
                declarations: Vec::new(),
                max_threads,
                max_block: hardware.max_block,
                max_blocks: hardware.max_blocks,
                max_blocks_name: None,
                bindings: None,
                max_grid_threads: api.pick(usize::MAX, u32::MAX as usize),
                linear_block: (best as usize).min(max_threads).max(1),
                fixed_block: None,
                shared: SharedMemory::up_to(shared),
            })
        }
    }
}

impl NativeProgram for Arc<Module> {
    fn binary(&self) -> Result<Vec<u8>> {
        Ok(self.image.saved())
    }

    fn global(&self, name: &str) -> Result<RawBuffer> {
        let absent = || {
            Error::invalid(format_args!(
                "the program has no __device__ or __constant__ variable {name:?}"
            ))
        };
        let symbol =
            CString::new(names::variable(name, &self.image.names)).map_err(|_| absent())?;
        let (driver, mut bytes) = (self.context.bind()?, 0);
        // SAFETY: the module is loaded, the name is terminated, and the call writes only the two results.
        let found = fetch(|address| unsafe {
            driver.module_global(address, &mut bytes, self.raw, symbol.as_ptr())
        });
        let address = found
            .map_err(|error| if driver.is(&error, sys::NOT_FOUND) { absent() } else { error })?;
        Ok(RawBuffer { handle: address.0, offset: 0, bytes })
    }
}

/// From CUDA 12.4, the driver tells each parameter's size, and refuses the index after the last.
fn sized_params(driver: &Bound, function: sys::Function) -> Result<Option<Vec<Parameter>>> {
    let mut params = Vec::new();
    loop {
        // SAFETY: the function is loaded, and the call only writes the offset and the size.
        match fetch(|size| unsafe { driver.function_param(function, params.len(), &mut 0, size) }) {
            Ok(size) => params.push(sized(size, None)),
            Err(error) if driver.is(&error, sys::INVALID_VALUE) => return Ok(Some(params)),
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let (raw, image) = (self.raw, std::mem::take(&mut self.image));
        self.context.release_in_lull(image.bytes(), move |driver| {
            let _kept = image;
            // SAFETY: the module is ours, and the runtime drops a kernel only after its last launch.
            unsafe { driver.module_unload(raw) }.ok()
        });
    }
}
