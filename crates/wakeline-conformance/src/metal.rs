//! Metal's own calls, made as another library would make them.

use std::ffi::c_void;

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSString;
use objc2_metal::{
    MTLCommandBuffer, MTLCommandEncoder, MTLCommandQueue, MTLComputeCommandEncoder, MTLDevice,
    MTLLibrary, MTLSharedEvent, MTLSize,
};
use wakeline::{Device, Raw, RawDevice, RawStream, Result, Stream};

type Commands = ProtocolObject<dyn MTLCommandBuffer>;
pub type Queue = Retained<ProtocolObject<dyn MTLCommandQueue>>;

/// # Safety
/// `handle` is an object of the protocol, which outlives the reference.
unsafe fn borrow<'a, P: ?Sized>(handle: *mut c_void) -> &'a ProtocolObject<P> {
    // SAFETY: by this function's terms.
    unsafe { &*handle.cast() }
}

fn native(device: &Device) -> &ProtocolObject<dyn MTLDevice> {
    let RawDevice::Metal { device, .. } = device.raw() else { unreachable!("it is Metal") };
    // SAFETY: the handle is valid while the device is.
    unsafe { borrow(device) }
}

fn commands(raw: &Raw) -> &Commands {
    let RawStream::Metal { command_buffer, .. } = raw.stream else { unreachable!("it is Metal") };
    // SAFETY: the handle is valid in the closure that is given `raw`.
    unsafe { borrow(command_buffer) }
}

/// An event for the GPU to wait at. Metal fails a command buffer that has waited some seconds.
#[derive(Clone)]
pub struct Gate(Retained<ProtocolObject<dyn MTLSharedEvent>>);

impl Gate {
    pub fn new(device: &Device) -> Self {
        Self(autoreleasepool(|_| native(device).newSharedEvent()).expect("a shared event"))
    }

    pub fn closure(&self) -> crate::gate::Hold {
        let gate = self.clone();
        Box::new(move |raw: &Raw| {
            gate.encode(commands(raw));
            Ok(())
        })
    }

    pub fn hold(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the closure encodes one wait into the given command buffer.
        unsafe { stream.enqueue((), self.closure()) }
    }

    /// Holds `queue` with a command buffer that wakeline knows nothing of.
    pub fn hold_queue(&self, queue: &Queue) {
        autoreleasepool(|_| {
            let commands = queue.commandBuffer().expect("a command buffer");
            self.encode(&commands);
            commands.commit();
        });
    }

    fn encode(&self, commands: &Commands) {
        commands.encodeWaitForEvent_value(ProtocolObject::from_ref(&*self.0), 1);
    }

    pub fn open(self) {
        autoreleasepool(|_| self.0.setSignaledValue(1));
    }
}

/// A queue that blocks at `capacity` unfinished command buffers.
pub fn queue(device: &Device, capacity: usize) -> Queue {
    let queue = || native(device).newCommandQueueWithMaxCommandBufferCount(capacity);
    autoreleasepool(|_| queue()).expect("a queue")
}

/// Sets the bytes of the first buffer to `value`. A blit takes only whole words on macOS, so this
/// goes through a kernel.
pub fn fill(raw: &Raw, value: u8) {
    let (commands, to) = (commands(raw), raw.buffers[0]);
    let text = format!(
        "#include <metal_stdlib>
        kernel void fill(device uchar *y [[buffer(0)]], uint i [[thread_position_in_grid]]) {{
            y[{} + i] = {value};
        }}",
        to.offset
    );
    let device = commands.device();
    let library = device.newLibraryWithSource_options_error(&NSString::from_str(&text), None);
    let function = library.expect("a library").newFunctionWithName(&NSString::from_str("fill"));
    let state = device.newComputePipelineStateWithFunction_error(&function.expect("a kernel"));
    let (state, pass) =
        (state.expect("a pipeline"), commands.computeCommandEncoder().expect("a pass"));
    pass.setComputePipelineState(&state);
    // SAFETY: the handle is a buffer of this device, and the kernel writes only the slice.
    unsafe { pass.setBuffer_offset_atIndex(Some(borrow(to.handle)), 0, 0) };
    let row = |width| MTLSize { width, height: 1, depth: 1 };
    pass.dispatchThreadgroups_threadsPerThreadgroup(row(to.bytes), row(1));
    pass.endEncoding();
}
