//! What a back end makes of a source.

use crate::{Error, ErrorKind, KernelInfo, NativeKernel, RawBuffer, Result};

/// The result of [`Backend::build`](crate::Backend::build). A back end with nothing but kernels can
/// collect them into one.
#[derive(Default)]
pub struct Built {
    /// The kernels that can be launched.
    pub kernels: Vec<(KernelInfo, Box<dyn NativeKernel>)>,
    /// The kernels that cannot, by name. The user gets the error on asking for that kernel.
    pub refused: Vec<(String, Error)>,
    /// The program as a whole, if it has a binary and variables to give.
    pub program: Option<Box<dyn NativeProgram>>,
}

impl Built {
    /// Adds the kernel called `name`, or the reason why it cannot be launched. An error that is not
    /// about this kernel alone is handed back, to fail the build.
    pub fn add(
        &mut self,
        name: &str,
        kernel: Result<(KernelInfo, Box<dyn NativeKernel>)>,
    ) -> Result<()> {
        match kernel {
            Ok(kernel) => self.kernels.push(kernel),
            Err(error)
                if matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::OutOfMemory) =>
            {
                return Err(error);
            }
            Err(error) => self.refused.push((name.into(), error)),
        }
        Ok(())
    }
}

impl FromIterator<(KernelInfo, Box<dyn NativeKernel>)> for Built {
    fn from_iter<I: IntoIterator<Item = (KernelInfo, Box<dyn NativeKernel>)>>(kernels: I) -> Self {
        Self { kernels: kernels.into_iter().collect(), ..Self::default() }
    }
}

/// A program as the back end that built it knows it.
pub trait NativeProgram: Send + Sync {
    /// The bytes from which this back end builds the same program without a compiler. It makes no driver call.
    fn binary(&self) -> Result<Vec<u8>>;

    /// The memory of the variable called `name`, which is valid for as long as this lives.
    fn global(&self, name: &str) -> Result<RawBuffer>;
}
