//! NVRTC and hiprtc.

use std::ffi::{CStr, c_char};

use super::{put, put_text};
use crate::code::compile::{Program, architectures};
use crate::model::{Api, Call, Code, Handle, Result, device};

const INVALID_INPUT: Code = 3;
const NO_SUCH_NAME: Code = 9;

fn program(call: &mut Call, handle: Handle) -> &mut Program {
    call.programs.get_mut(&handle).unwrap_or_else(|| breach!("{handle:#x} is no live program"))
}

unsafe fn text(start: *const c_char) -> Result<String> {
    // SAFETY: the caller's text ends in NUL, unless the pointer is null.
    let read = || unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned();
    (!start.is_null()).then(read).ok_or(INVALID_INPUT)
}

exports! { call;
    fn nvrtcVersion(major: *mut i32, minor: *mut i32) {
        put(major, call.settings.cuda / 1000).and(put(minor, call.settings.cuda % 1000 / 10))
    }
    fn nvrtcGetNumSupportedArchs(count: *mut i32) {
        put(count, architectures(call.settings.cuda).len() as i32)
    }
    fn nvrtcGetSupportedArchs(list: *mut i32) {
        architectures(call.settings.cuda).iter().enumerate().try_for_each(|(at, sm)| put(list.add(at), *sm))
    }
    fn nvrtcCreateProgram | hiprtcCreateProgram(
        handle: *mut Handle, source: *const c_char, name: *const c_char,
        count: i32, headers: *const *const c_char, names: *const *const c_char
    ) {
        let (source, name) = (text(source)?, text(name).unwrap_or_else(|_| "default_program".into()));
        let header = |at| Ok((text(*names.offset(at))?, text(*headers.offset(at))?));
        let headers = (0..count as isize).map(header).collect::<Result<Vec<_>>>()?;
        if call.api == Api::Hip && headers.iter().any(|(_, text)| text.is_empty()) {
            return Err(INVALID_INPUT);
        }
        let new = call.new_handle();
        call.programs.insert(new, Program { name, source, headers, ..Program::default() });
        put(handle, new)
    }
    fn nvrtcDestroyProgram | hiprtcDestroyProgram(handle: *mut Handle) {
        let handle = handle.as_mut().ok_or(INVALID_INPUT)?;
        program(call, *handle);
        call.programs.remove(&std::mem::take(handle));
        Ok(())
    }
    fn nvrtcAddNameExpression | hiprtcAddNameExpression(handle: Handle, name: *const c_char) {
        text(name).map(|name| program(call, handle).names.push((name, None)))
    }
    fn nvrtcGetLoweredName | hiprtcGetLoweredName(handle: Handle, name: *const c_char, symbol: *mut *const c_char) {
        let name = text(name)?;
        let known = program(call, handle).names.iter().find(|(known, _)| *known == name);
        put(symbol, known.and_then(|(_, symbol)| symbol.as_ref()).ok_or(NO_SUCH_NAME)?.as_ptr())
    }
    fn nvrtcCompileProgram | hiprtcCompileProgram(handle: Handle, count: i32, options: *const *const c_char) {
        call.blocks("it compiles");
        let options = (0..count as isize).map(|at| text(*options.offset(at))).collect::<Result<Vec<_>>>()?;
        // With no architecture given, hiprtc builds for the current device.
        let (api, cuda) = (call.api, call.settings.cuda);
        let gfx = if api == Api::Hip { device::GFX[call.context().device] } else { "" };
        // A compiler is no part of the driver, and holds up none of its calls.
        let mut taken = std::mem::take(program(call, handle));
        let compiled = call.unlocked(|| taken.compile(api, &options, cuda, gfx));
        *program(call, handle) = taken;
        compiled
    }
    fn nvrtcGetProgramLogSize(handle: Handle, size: *mut usize) { put(size, program(call, handle).log.len() + 1) }
    fn nvrtcGetProgramLog(handle: Handle, log: *mut c_char) { put_text(log, usize::MAX, &program(call, handle).log) }
    // hiprtc neither counts nor writes a NUL.
    fn hiprtcGetProgramLogSize(handle: Handle, size: *mut usize) { put(size, program(call, handle).log.len()) }
    fn hiprtcGetProgramLog(handle: Handle, log: *mut u8) { put_bytes(log, program(call, handle).log.as_bytes()) }
    fn nvrtcGetPTXSize | hiprtcGetCodeSize(handle: Handle, size: *mut usize) {
        put(size, program(call, handle).output.len())
    }
    fn nvrtcGetPTX | hiprtcGetCode(handle: Handle, code: *mut u8) { put_bytes(code, &program(call, handle).output) }
    // As for a virtual architecture, there is no cubin.
    fn nvrtcGetCUBINSize(handle: Handle, size: *mut usize) {
        program(call, handle);
        put(size, 0)
    }
    fn nvrtcGetCUBIN(handle: Handle, code: *mut u8) {
        program(call, handle);
        put_bytes(code, &[])
    }
}

unsafe fn put_bytes(place: *mut u8, bytes: &[u8]) -> Result {
    // SAFETY: the caller has asked for the size, and made room.
    let write = || unsafe { place.copy_from(bytes.as_ptr(), bytes.len()) };
    (!place.is_null()).then(write).ok_or(INVALID_INPUT)
}
