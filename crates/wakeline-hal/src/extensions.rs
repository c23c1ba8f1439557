//! What only one API can do. Each function takes any back end, and refuses the others.
#![allow(unused_imports, unused_variables, reason = "a build may lack any of these back ends")]

use std::any::Any;

use crate::{AnyPort, Backend, Error, ErrorKind, Keep, Result};

/// On CUDA, turns the persisting lines of the L2 cache into normal ones. May block.
pub fn reset_persisting_l2(backend: &dyn Backend) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = (backend as &dyn Any).downcast_ref::<crate::cuda::Cuda>()
        && let Some(result) = cuda.reset_persisting_l2()
    {
        return result;
    }
    Err(Error::new(ErrorKind::Unsupported, "only CUDA has a persisting L2 cache"))
}

/// On Vulkan, follows another library's timeline semaphore.
///
/// # Safety
/// `raw` is a timeline semaphore of the device, and valid while `owner` lives.
pub unsafe fn adopt_semaphore(backend: &dyn Backend, raw: u64, owner: Keep) -> Result<AnyPort> {
    #[cfg(feature = "vulkan")]
    if let Some(vulkan) = (backend as &dyn Any).downcast_ref::<crate::vulkan::Vulkan>() {
        // SAFETY: by this function's terms.
        return unsafe { vulkan.adopt_semaphore(raw, owner) };
    }
    Err(Error::new(ErrorKind::Unsupported, "only Vulkan has timeline semaphores"))
}
