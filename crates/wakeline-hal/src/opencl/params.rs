//! Asks the driver what a kernel's parameters are.

use cl3::kernel::*;

use super::handle::{Call, Owned, up_to_nul};
use crate::common::c_types::builtin;
use crate::{Parameter, Result};

/// The most bytes of arguments that every device takes.
const MAX_ARGUMENT: usize = 1024;

/// One parameter, as the source declares it.
pub(super) struct Declared {
    pub role: Role,
    /// The name of its type, with any typedef left as it is.
    pub type_name: String,
    /// Such as `global const float* x`. It is empty if the driver does not tell.
    pub declaration: String,
}

pub(super) enum Role {
    /// A buffer or a value.
    Argument(Parameter),
    /// A pointer to local memory.
    Local,
    /// An image, a sampler, a pipe or a queue, for which there is no kind of argument.
    Object,
}

/// The parameters of a kernel that nobody else has yet.
pub(super) fn declared(kernel: &Owned) -> Result<Vec<Declared>> {
    let count = get_kernel_info(kernel.raw(), CL_KERNEL_NUM_ARGS).call("clGetKernelInfo")?;
    Ok((0..u32::from(count)).map(|index| one(kernel, index)).collect())
}

fn one(kernel: &Owned, index: u32) -> Declared {
    let detail = |name| get_kernel_arg_info(kernel.raw(), index, name).ok();
    let text = |name| detail(name).map(up_to_nul).unwrap_or_default();
    let (type_name, name) = (text(CL_KERNEL_ARG_TYPE_NAME), text(CL_KERNEL_ARG_NAME));
    let qualifiers = detail(CL_KERNEL_ARG_TYPE_QUALIFIER).map_or(0, u64::from);
    let is = |qualifier: u32| qualifiers & u64::from(qualifier) != 0;
    // Only an image or a pipe is declared `read_only`, `write_only` or `read_write`.
    let access = detail(CL_KERNEL_ARG_ACCESS_QUALIFIER).map(u32::from);
    let has_access = access.is_some_and(|access| access != CL_KERNEL_ARG_ACCESS_NONE);
    let is_object =
        (has_access && !type_name.ends_with('*')) || matches!(&*type_name, "sampler_t" | "queue_t");
    let (role, prefix) = match detail(CL_KERNEL_ARG_ADDRESS_QUALIFIER).map(u32::from) {
        _ if is(CL_KERNEL_ARG_TYPE_PIPE) => (Role::Object, "pipe "),
        _ if is_object => (Role::Object, ""),
        Some(CL_KERNEL_ARG_ADDRESS_LOCAL) => (Role::Local, "local "),
        Some(CL_KERNEL_ARG_ADDRESS_PRIVATE) => {
            let (size, number) = builtin(&type_name).unzip();
            let size = size.or_else(|| accepted_size(kernel, index));
            (Role::Argument(Parameter::Scalar(size, number)), "")
        }
        Some(CL_KERNEL_ARG_ADDRESS_CONSTANT) => (Role::Argument(Parameter::Buffer), "constant "),
        Some(_) if is(CL_KERNEL_ARG_TYPE_CONST) => {
            (Role::Argument(Parameter::Buffer), "global const ")
        }
        Some(_) => (Role::Argument(Parameter::Buffer), "global "),
        None => (Role::Argument(Parameter::Unknown), ""),
    };
    let declaration = format!("{prefix}{type_name} {name}").trim().into();
    Declared { role, type_name, declaration }
}

/// The size of a struct or typedef, if the driver accepts exactly one. There is no query for it.
fn accepted_size(kernel: &Owned, index: u32) -> Option<usize> {
    let zeros = [0u64; MAX_ARGUMENT / 8];
    let accepts = |size: &usize| {
        // SAFETY: nobody else has the kernel yet, and `zeros` is as long as any size tried.
        unsafe { set_kernel_arg(kernel.raw(), index, *size, zeros.as_ptr().cast()) }.is_ok()
    };
    let mut accepted = (1..=MAX_ARGUMENT).filter(accepts);
    accepted.next().filter(|_| accepted.next().is_none())
}
