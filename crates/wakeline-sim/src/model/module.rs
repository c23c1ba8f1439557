//! Modules, their functions, and launches.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};

use super::order::Clock;
use super::{
    Action, Api, Call, Handle, INVALID_VALUE, NOT_FOUND, Result, Work, World, device, stale, valid,
};
use crate::code::twins::{self, Argument, Launch};
use crate::code::{Entry, image};

const HIP_INVALID_CONFIGURATION: i32 = 9;

pub struct Module {
    pub context: Handle,
    functions: Vec<Handle>,
    image: Vec<u8>,
    /// The address and size of each variable that has been asked for. The others have no memory.
    variables: HashMap<String, (usize, usize)>,
    uses: Clock,
}

pub struct Function {
    pub name: CString,
    /// The size of each parameter.
    pub sizes: Vec<usize>,
    pub max_shared: u32,
    pub loaded: bool,
    module: Handle,
}

/// A launch, with its arguments copied.
#[derive(Clone)]
pub struct KernelCall {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    values: Vec<Vec<u8>>,
}

impl World {
    pub(super) fn forget_unloaded_functions(&mut self) {
        self.functions.retain(|_, function| self.modules.contains_key(&function.module));
    }
}

impl Call {
    /// # Safety
    /// `start` is null, or the start of a whole ELF file or of text that ends in NUL.
    pub unsafe fn load(&mut self, start: *const u8, log: &mut String) -> Result<Handle> {
        self.blocks("it loads code");
        let (context, ordinal) = (self.healthy()?, self.context().device);
        self.spoils_captures();
        valid(!start.is_null())?;
        self.wait_for_device();
        // SAFETY: the caller's promise.
        let bytes = unsafe { image::extent(start) };
        let entries = image::entries(bytes, self.api, ordinal, self.settings.cuda);
        let entries = entries.map_err(|(code, why)| {
            *log = why;
            code
        })?;
        let (module, max_shared) = (self.new_handle(), self.api.max_shared());
        let add = |Entry { name, sizes }| {
            let (handle, name) = (self.new_handle(), CString::new(name).unwrap_or_default());
            self.functions
                .insert(handle, Function { name, sizes, max_shared, module, loaded: false });
            handle
        };
        let functions = entries.into_iter().map(add).collect();
        let (image, variables, uses) = (bytes.to_vec(), HashMap::new(), Clock::default());
        self.modules.insert(module, Module { context, functions, image, variables, uses });
        Ok(module)
    }

    fn module(&mut self, handle: Handle) -> &mut Module {
        let owner = self.modules.get(&handle).unwrap_or_else(|| stale("module", handle)).context;
        self.require_current("module", owner);
        self.modules.get_mut(&handle).expect("it was just found")
    }

    pub fn unload(&mut self, handle: Handle) -> Result {
        self.blocks("it may wait for the device");
        self.spoils_captures();
        let mut is_idle = self.module(handle).uses.is_known();
        for (address, _) in std::mem::take(&mut self.module(handle).variables).into_values() {
            is_idle &= self.remove_variable(address);
        }
        self.modules.remove(&handle);
        self.forget_unloaded_functions();
        self.healthy()?;
        require!(is_idle, "the module is unloaded while queued work may use it");
        self.wait_for_device();
        Ok(())
    }

    /// The address and size of a variable.
    pub fn variable(&mut self, module: Handle, name: &str) -> Result<(usize, usize)> {
        self.healthy()?;
        if let Some(known) = self.module(module).variables.get(name) {
            return Ok(*known);
        }
        let first = image::variable(&self.module(module).image, name).ok_or(NOT_FOUND)?;
        let found = (self.add_variable(&first)?, first.len());
        self.module(module).variables.insert(name.into(), found);
        Ok(found)
    }

    /// They are not loaded yet.
    pub fn functions_of(&mut self, module: Handle) -> Result<Vec<Handle>> {
        self.healthy().map(|_| self.module(module).functions.clone())
    }

    pub fn function_named(&mut self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut functions = self.functions_of(module)?.into_iter();
        let handle = functions.find(|handle| *self.functions[handle].name == *name);
        handle.ok_or(NOT_FOUND).and_then(|handle| self.load_function(handle).map(|()| handle))
    }

    pub fn function(&mut self, handle: Handle) -> Result<&mut Function> {
        let module =
            self.functions.get(&handle).unwrap_or_else(|| stale("function", handle)).module;
        self.module(module);
        self.healthy()?;
        Ok(self.functions.get_mut(&handle).expect("it was just found"))
    }

    /// Loads it if need be, as lazy loading does.
    pub fn loaded_function(&mut self, handle: Handle) -> Result<&mut Function> {
        if !self.function(handle)?.loaded {
            self.load_function(handle)?;
        }
        self.function(handle)
    }

    pub fn load_function(&mut self, handle: Handle) -> Result {
        self.blocks("it loads code");
        self.spoils_captures();
        if !std::mem::replace(&mut self.function(handle)?.loaded, true) {
            self.wait_for_device();
        }
        Ok(())
    }

    /// # Safety
    /// `values` points to a pointer to each of the function's arguments.
    pub unsafe fn kernel_call(
        &mut self,
        function: Handle,
        [grid, block]: [[u32; 3]; 2],
        shared: u32,
        values: *const *const c_void,
    ) -> Result<KernelCall> {
        let sizes = &self.loaded_function(function)?.sizes;
        valid(sizes.is_empty() || !values.is_null())?;
        // SAFETY: the caller's promise.
        let read = |(index, size): (usize, &usize)| unsafe {
            std::slice::from_raw_parts(values.add(index).read().cast(), *size).to_vec()
        };
        let values = sizes.iter().enumerate().map(read).collect();
        Ok(KernelCall { function, grid, block, shared, values })
    }

    /// Refuses a launch that is beyond the limits of its kernel or the device.
    pub(super) fn check_launch(&mut self, call: &KernelCall) -> Result {
        let (KernelCall { function, grid, block, shared, .. }, api) = (call, self.api);
        valid(*shared <= self.function(*function)?.max_shared)?;
        let fits = |side: usize| {
            let threads = u64::from(grid[side]) * u64::from(block[side]);
            (1..=api.max_grid()[side]).contains(&grid[side])
                && (1..=device::MAX_BLOCK[side]).contains(&block[side])
                && (api == Api::Cuda || threads < 1 << 32)
        };
        if !(0..3).all(fits) || block.iter().product::<u32>() > device::MAX_THREADS {
            return Err(if api == Api::Hip { HIP_INVALID_CONFIGURATION } else { INVALID_VALUE });
        }
        Ok(())
    }

    pub fn launch(&mut self, call: KernelCall, stream: Handle) -> Result {
        let (stream, context) = (self.stream_with_room(stream)?, self.current());
        let KernelCall { function, grid, block, shared, .. } = call;
        let Function { name, sizes, module, .. } = self.function(function)?;
        let (twin, module) = (twins::find(&name.to_string_lossy(), sizes), *module);
        self.check_launch(&call)?;
        let mut bases = Vec::new();
        let read =
            |(bytes, parameter): (&Vec<u8>, &twins::Parameter)| match parameter.address(bytes) {
                None | Some(0) => Argument::Bytes(bytes.clone()),
                Some(address) => {
                    let region = self.reach(address, context);
                    bases.push(region.base);
                    Argument::Memory(region)
                }
            };
        let arguments = call.values.iter().zip(twin.parameters).map(read).collect();
        let launch = Launch { twin, grid, block, shared, arguments };
        let done = self.submit_using(stream, Work::Kernel(launch), &bases);
        self.module(module).uses.merge(&done);
        self.capture_node(stream, || Action::Kernel(call));
        Ok(())
    }
}
