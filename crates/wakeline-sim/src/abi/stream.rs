//! Streams, events and graph capture.

use std::ffi::c_void;

use super::put;
use crate::model::{Code, Handle, INVALID_VALUE, Work, valid};

pub type HostFunction = unsafe extern "C" fn(*mut c_void);
pub type Callback = unsafe extern "C" fn(Handle, Code, *mut c_void);

exports! { call;
    fn cuCtxGetStreamPriorityRange | hipDeviceGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) {
        // Either may be null.
        let range = call.api.priorities();
        call.healthy().map(|_| _ = (put(least, range.0), put(greatest, range.1)))
    }
    fn cuStreamCreate | hipStreamCreateWithFlags(stream: *mut Handle, flags: u32) {
        put(stream, call.create_stream(flags, 0)?)
    }
    fn cuStreamCreateWithPriority | hipStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32) {
        put(stream, call.create_stream(flags, priority)?)
    }
    fn cuStreamGetPriority | hipStreamGetPriority(stream: Handle, priority: *mut i32) {
        call.stream(stream).and_then(|stream| put(priority, call.stream_mut(stream).priority))
    }
    fn cuStreamGetFlags | hipStreamGetFlags(stream: Handle, flags: *mut u32) {
        call.stream(stream).and_then(|stream| put(flags, call.stream_mut(stream).flags))
    }
    fn cuStreamGetCtx(stream: Handle, context: *mut Handle) { put(context, call.stream_context(stream)) }
    fn cuStreamDestroy_v2 | hipStreamDestroy(stream: Handle) { call.destroy_stream(stream) }
    fn cuStreamQuery | hipStreamQuery(stream: Handle) { call.query_stream(stream) }
    fn cuStreamSynchronize | hipStreamSynchronize(stream: Handle) { call.synchronize_stream(stream) }
    fn cuStreamWaitEvent | hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        call.wait_event(stream, event, flags)
    }
    fn cuStreamWriteValue64_v2 | hipStreamWriteValue64(stream: Handle, word: usize, value: u64, flags: u32) {
        call.write(stream, word, value, flags)
    }
    fn cuStreamWaitValue32_v2(stream: Handle, word: usize, value: u32, flags: u32) {
        call.wait_value(stream, word, value, flags)
    }
    fn hipStreamWaitValue32(stream: Handle, word: usize, value: u32, flags: u32, mask: u32) {
        valid(mask == u32::MAX).and_then(|()| call.wait_value(stream, word, value, flags))
    }
    fn cuLaunchHostFunc | hipLaunchHostFunc(stream: Handle, function: Option<HostFunction>, data: *mut c_void) {
        call.enqueue(stream, Work::HostFunction(function.ok_or(INVALID_VALUE)?, data.expose_provenance()))
    }
    fn hipStreamAddCallback(stream: Handle, function: Option<Callback>, data: *mut c_void, flags: u32) {
        valid(flags == 0)?;
        call.enqueue(stream, Work::Callback(function.ok_or(INVALID_VALUE)?, stream, data.expose_provenance()))
    }

    fn cuEventCreate | hipEventCreateWithFlags(event: *mut Handle, flags: u32) {
        put(event, call.create_event(flags)?)
    }
    fn cuEventDestroy_v2 | hipEventDestroy(event: Handle) { call.destroy_event(event) }
    fn cuEventRecord | hipEventRecord(event: Handle, stream: Handle) { call.record(event, stream) }
    fn cuEventQuery | hipEventQuery(event: Handle) { call.query_event(event) }
    fn cuEventSynchronize | hipEventSynchronize(event: Handle) { call.synchronize_event(event) }
    fn cuEventElapsedTime | cuEventElapsedTime_v2 | hipEventElapsedTime(millis: *mut f32, start: Handle, end: Handle) {
        put(millis, call.elapsed_millis(start, end)?)
    }

    fn cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode(mode: *mut u32) {
        put(mode, call.exchange_capture_mode(*mode.as_ref().ok_or(INVALID_VALUE)?)?)
    }
    fn cuStreamIsCapturing | hipStreamIsCapturing(stream: Handle, status: *mut u32) {
        put(status, call.is_capturing(stream)?.into())
    }
    fn cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream: Handle, mode: u32) {
        call.begin_capture(stream, mode)
    }
    fn cuStreamEndCapture | hipStreamEndCapture(stream: Handle, graph: *mut Handle) {
        put(graph, call.end_capture(stream)?)
    }
}
