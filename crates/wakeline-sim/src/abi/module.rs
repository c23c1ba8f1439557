//! Modules, functions and launches.

use std::ffi::{CStr, c_char, c_void};

use super::{put, put_text, unsupported};
use crate::model::{Call, Handle, INVALID_VALUE, Result, device, valid};

const ERROR_LOG: u32 = 5;
const ERROR_LOG_SIZE: u32 = 6;
const MAX_DYNAMIC_SHARED: u32 = 8;
const FUNCTION_NOT_LOADED: i32 = 913;

/// The least grid that fills the device, and its block.
fn occupancy(call: &mut Call, function: Handle, limit: i32) -> Result<(i32, i32)> {
    call.loaded_function(function)?;
    valid(limit >= 0)?;
    // Not a power of two, as on some real devices.
    let block = if limit == 0 { 768 } else { limit.min(768) };
    Ok((2 * device::MULTIPROCESSORS, block))
}

exports! { call;
    fn cuModuleLoadData | hipModuleLoadData(module: *mut Handle, image: *const u8) {
        put(module, call.load(image, &mut String::new())?)
    }
    fn cuModuleLoadDataEx(module: *mut Handle, image: *const u8, count: u32, options: *const u32, values: *mut usize) {
        let mut log = String::new();
        let loaded = call.load(image, &mut log);
        let value = |option| Some(values.add((0..count as usize).find(|at| *options.add(*at) == option)?));
        if let (Some(text), Some(size)) = (value(ERROR_LOG), value(ERROR_LOG_SIZE)) {
            // The size is the value itself, and becomes the number of bytes filled.
            let room = *size as u32 as usize;
            put_text(text.cast::<*mut c_char>().read(), room, &log)?;
            *size = log.len().min(room);
        }
        put(module, loaded?)
    }
    fn cuModuleUnload | hipModuleUnload(module: Handle) { call.unload(module) }
    fn cuModuleGetFunction | hipModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) {
        valid(!name.is_null())?;
        put(function, call.function_named(module, CStr::from_ptr(name))?)
    }
    fn cuModuleGetGlobal_v2 | hipModuleGetGlobal(address: *mut usize, bytes: *mut usize, module: Handle, name: *const c_char) {
        valid(!name.is_null())?;
        let found = call.variable(module, &CStr::from_ptr(name).to_string_lossy())?;
        put(address, found.0).and(put(bytes, found.1))
    }
    fn cuModuleGetFunctionCount(count: *mut u32, module: Handle) {
        put(count, call.functions_of(module)?.len() as u32)
    }
    fn cuModuleEnumerateFunctions(functions: *mut Handle, count: u32, module: Handle) {
        let mut places = call.functions_of(module)?.into_iter().zip(0..count as usize);
        places.try_for_each(|(function, at)| put(functions.add(at), function))
    }

    fn cuFuncGetName(name: *mut *const c_char, function: Handle) {
        put(name, call.function(function)?.name.as_ptr())
    }
    fn cuFuncLoad(function: Handle) { call.load_function(function) }
    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: *mut usize, size: *mut usize) {
        let sizes = call.loaded_function(function)?.sizes.get(..=index).ok_or(INVALID_VALUE)?;
        let after = |end: usize, size: &usize| end.next_multiple_of(1 << size.trailing_zeros().min(3)) + size;
        // The size is optional.
        _ = put(size, sizes[index]);
        put(offset, sizes.iter().fold(0, after) - sizes[index])
    }
    fn cuFuncGetAttribute | hipFuncGetAttribute(value: *mut i32, attribute: u32, function: Handle) {
        let function = call.function(function)?;
        put(value, match attribute {
            0 | 2 | MAX_DYNAMIC_SHARED if !function.loaded => return Err(FUNCTION_NOT_LOADED),
            0 => device::MAX_THREADS as i32,
            // Static shared, constant and local memory.
            1..=3 => 0,
            // Registers.
            4 => 32,
            MAX_DYNAMIC_SHARED => function.max_shared as i32,
            _ => unsupported(&format!("function attribute {attribute}")),
        })
    }
    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) {
        if attribute != MAX_DYNAMIC_SHARED {
            unsupported(&format!("setting function attribute {attribute}"));
        }
        valid(value <= device::SHARED_OPT_IN)?;
        call.loaded_function(function).map(|function| function.max_shared = value)
    }
    fn cuOccupancyMaxPotentialBlockSize(
        grid: *mut i32, block: *mut i32, function: Handle, _to_shared: *const c_void, _shared: usize, limit: i32
    ) {
        occupancy(call, function, limit).and_then(|best| put(grid, best.0).and(put(block, best.1)))
    }
    fn hipModuleOccupancyMaxPotentialBlockSize(grid: *mut i32, block: *mut i32, function: Handle, _shared: usize, limit: i32) {
        occupancy(call, function, limit).and_then(|best| put(grid, best.0).and(put(block, best.1)))
    }
    fn cuLaunchKernel | hipModuleLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: Handle, arguments: *const *const c_void, extra: *const *const c_void
    ) {
        if !extra.is_null() {
            unsupported("passing arguments in `extra`");
        }
        let kernel = call.kernel_call(function, [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]], shared, arguments)?;
        call.launch(kernel, stream)
    }
}
