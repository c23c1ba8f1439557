//! Has a worker compile the [variant](wakeline_hal::NativeKernel) of a kernel that a launch needs, so that
//! neither the caller nor the feeder waits for a compiler.

use std::collections::BTreeMap;
use std::sync::Arc;

use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::unwind::catch;
use wakeline_hal::{Compiled, Launch};

use super::{DeviceRef, nesting};
use crate::reactor::{Completer, Owner, Point};

/// The end of each compilation that is under way, by the id of the kernel and the number of the variant.
pub(super) type Compiling = Mutex<BTreeMap<(u64, usize), Point>>;

/// The point from which `launch` can run over these `blocks`, unless it can now.
#[inline]
pub(super) fn needed_by(device: &DeviceRef, launch: &Launch, blocks: [usize; 3]) -> Option<Point> {
    let number = launch.kernel.native.missing_variant(launch, blocks)?;
    Some(compile(device, &launch.kernel, number))
}

#[cold]
fn compile(device: &DeviceRef, kernel: &Arc<Compiled>, number: usize) -> Point {
    let (key, mut compiling) = ((kernel.id, number), device.compiling.lock());
    if let Some(done) = compiling.get(&key) {
        return done.clone();
    }
    let (completer, done) = Completer::new(Owner::Other);
    compiling.insert(key, done.clone());
    drop(compiling);
    let (owner, kernel) = (device.clone(), kernel.clone());
    device.workers.spawn(move || {
        let work = || nesting::with_stack(kernel.nesting, || kernel.native.compile_variant(number));
        let compiled = catch("compiling a kernel", work).flatten();
        // After a failure, the next launch tries again.
        owner.compiling.lock().remove(&key);
        completer.complete(compiled.inspect_err(|error| owner.note(error)));
    });
    done
}
