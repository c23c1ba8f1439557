//! Metal's compiler, and its reflection.

use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2::{Message, available, msg_send};
use objc2_foundation::{NSArray, NSDictionary, NSError, NSString};
use objc2_metal::{
    MTLBinding, MTLBindingAccess, MTLBindingType, MTLBufferBinding, MTLCompileOptions,
    MTLComputePipelineState, MTLDevice, MTLFunction, MTLFunctionConstantValues, MTLFunctionType,
    MTLGPUFamily, MTLLanguageVersion, MTLLibrary, MTLLibraryOptimizationLevel,
    MTLMathFloatingPointFunctions, MTLMathMode, MTLPipelineOption,
};

use super::{Device, Object, failure, pooled};
use crate::metal::error::Failure;
use crate::metal::flags::{Flags, Math};
use crate::metal::kernel::{Reflection, Slot};

pub struct Pipeline(pub(super) Object<dyn MTLComputePipelineState>);

/// The error has the name of the call.
type Called<T> = Result<T, (&'static str, Failure)>;

fn by(call: &'static str) -> impl Fn(Retained<NSError>) -> (&'static str, Failure) {
    move |error| (call, failure(&error))
}

/// Reads a collection that may be nil when it is empty, on which its binding would panic.
macro_rules! collection {
    ($object:expr, $getter:ident as $type:ty) => {{
        // SAFETY: each use names a property of its object, with the type that the header gives it.
        let collection: Option<Retained<$type>> = unsafe { msg_send![$object, $getter] };
        collection
    }};
}

impl Device {
    /// Every kernel of `text`. It blocks.
    pub(in crate::metal) fn compile(
        &self,
        text: &str,
        flags: Flags,
    ) -> Called<Vec<(Reflection, Pipeline)>> {
        pooled(|| {
            let (text, options) = (NSString::from_str(text), self.options(flags)?);
            let library = self.0.newLibraryWithSource_options_error(&text, Some(&options));
            let (library, mut kernels) = (library.map_err(by("newLibraryWithSource"))?, Vec::new());
            let names = collection!(&*library, functionNames as NSArray<NSString>);
            for name in items(names) {
                let function = library.newFunctionWithName(&name);
                let is_kernel = |function: &Retained<ProtocolObject<dyn MTLFunction>>| {
                    function.functionType() == MTLFunctionType::Kernel
                };
                let Some(mut function) = function.filter(is_kernel) else { continue };
                let constants =
                    collection!(&*function, functionConstantsDictionary as NSDictionary);
                if constants.is_some_and(|constants| constants.count() > 0) {
                    // Metal aborts if a pipeline is made from a function that has not been specialised.
                    let none = MTLFunctionConstantValues::new();
                    function = library
                        .newFunctionWithName_constantValues_error(&name, &none)
                        .map_err(by("newFunctionWithName"))?;
                }
                kernels.push(self.pipeline(name.to_string(), &function)?);
            }
            Ok(kernels)
        })
    }

    fn options(&self, flags: Flags) -> Called<Retained<MTLCompileOptions>> {
        let options = MTLCompileOptions::new();
        // The default would depend on the SDK that the program was linked with.
        let newest = match () {
            () if available!(macos = 26.0) && self.0.supportsFamily(MTLGPUFamily::Metal4) => (4, 0),
            () if available!(macos = 15.0) => (3, 2),
            () if available!(macos = 14.0) => (3, 1),
            () => (3, 0),
        };
        options.setLanguageVersion(match flags.version.unwrap_or(newest) {
            version if version > newest => {
                let text =
                    format!("this system and device have no MSL after {}.{}", newest.0, newest.1);
                return Err(("setLanguageVersion", Failure { code: 0, text }));
            }
            (4, 0) => MTLLanguageVersion::Version4_0,
            (3, 2) => MTLLanguageVersion::Version3_2,
            (3, 1) => MTLLanguageVersion::Version3_1,
            _ => MTLLanguageVersion::Version3_0,
        });
        if available!(macos = 15.0) {
            options.setMathMode(match flags.math {
                Math::Safe => MTLMathMode::Safe,
                Math::Relaxed => MTLMathMode::Relaxed,
                Math::Fast => MTLMathMode::Fast,
            });
            options.setMathFloatingPointFunctions(match flags.fast_functions {
                true => MTLMathFloatingPointFunctions::Fast,
                false => MTLMathFloatingPointFunctions::Precise,
            });
        } else {
            // The one switch allows both, so it is on only if the user has allowed both.
            #[expect(deprecated, reason = "its successors came with macOS 15")]
            options.setFastMathEnabled(flags.math == Math::Fast && flags.fast_functions);
        }
        if flags.small {
            options.setOptimizationLevel(MTLLibraryOptimizationLevel::Size);
        }
        Ok(options)
    }

    fn pipeline(
        &self,
        name: String,
        function: &ProtocolObject<dyn MTLFunction>,
    ) -> Called<(Reflection, Pipeline)> {
        let (mut reflection, wanted) =
            (None, MTLPipelineOption::BindingInfo | MTLPipelineOption::BufferTypeInfo);
        // SAFETY: the function is a specialised kernel. What it does is for its launches to answer.
        let state = unsafe {
            self.0.newComputePipelineStateWithFunction_options_reflection_error(
                function,
                wanted,
                Some(&mut reflection),
            )
        };
        let state = state.map_err(by("newComputePipelineState"))?;
        let bindings = reflection.and_then(|reflection| {
            collection!(&*reflection, bindings as NSArray<ProtocolObject<dyn MTLBinding>>)
        });
        let reflection = Reflection {
            name,
            max_threads: state.maxTotalThreadsPerThreadgroup(),
            own_shared: state.staticThreadgroupMemoryLength(),
            slots: items(bindings).map(slot).collect(),
        };
        Ok((reflection, Pipeline(Object::new(state))))
    }
}

fn items<T: Message>(array: Option<Retained<NSArray<T>>>) -> impl Iterator<Item = Retained<T>> {
    array.into_iter().flat_map(|array| array.to_vec())
}

fn slot(binding: Retained<ProtocolObject<dyn MTLBinding>>) -> Slot {
    let (index, name) = (binding.index(), binding.name().to_string());
    match binding.r#type() {
        MTLBindingType::Buffer => {
            let writable = binding.access() != MTLBindingAccess::ReadOnly;
            // SAFETY: a binding's type says which protocol it has.
            let buffer: Retained<ProtocolObject<dyn MTLBufferBinding>> =
                unsafe { Retained::cast_unchecked(binding) };
            let (data_type, bytes) = (buffer.bufferDataType().0, buffer.bufferDataSize());
            Slot::Buffer { index, name, data_type, bytes, writable }
        }
        MTLBindingType::ThreadgroupMemory => Slot::Shared { index, name },
        _ => Slot::Other(name),
    }
}
