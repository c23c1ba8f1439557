//! Checks the shared memory of a launch, which comes from its grid or from `Shared` arguments.

use std::fmt::Display;

use wakeline_hal::{Error, KernelInfo, Result, SharedArgument, SharedMemory};

#[cold]
fn refuse<T>(kernel: &KernelInfo, why: impl Display) -> Result<T> {
    Err(Error::invalid(format_args!("kernel {:?} {why}", kernel.name)))
}

/// Checks that there is an argument for each of the kernel's pointers to shared memory. A single pointer
/// may be left to the grid.
#[inline]
pub(super) fn check_count(kernel: &KernelInfo, given: &[SharedArgument]) -> Result<()> {
    let Some(pointers) = &kernel.shared.pointers else { return Ok(()) };
    let (wanted, given) = (pointers.len(), given.len());
    if wanted == given || (wanted, given) == (1, 0) {
        return Ok(());
    }
    if wanted == 0 {
        return refuse(kernel, "has no pointer to shared memory, so it takes no Shared argument");
    }
    let all = Vec::from_iter(pointers.iter().map(|pointer| &*pointer.declaration)).join(", ");
    let why = format_args!(
        "takes a Shared(bytes) argument for each pointer to shared memory, which is {wanted} \
         (`{all}`), not {given}"
    );
    refuse(kernel, why)
}

/// Checks that each of the arguments, whose count is right, stands where its pointer does.
#[inline]
pub(super) fn check_places(kernel: &KernelInfo, given: &[SharedArgument]) -> Result<()> {
    for (arg, pointer) in given.iter().zip(kernel.shared.pointers.iter().flatten()) {
        if let Some(place) = pointer.place.filter(|place| *place != arg.place) {
            let (declaration, given) = (&pointer.declaration, arg.place);
            let why = format_args!(
                "has `{declaration}` as argument {place}, but its Shared(bytes) is argument {given}"
            );
            return refuse(kernel, why);
        }
    }
    Ok(())
}

/// The bytes for each block of a launch whose grid asks for `of_grid`, if the kernel can have them.
#[inline]
pub(super) fn total(
    kernel: &KernelInfo,
    of_grid: usize,
    given: &[SharedArgument],
) -> Result<usize> {
    let SharedMemory { most, pointers, grain } = &kernel.shared;
    let mut pointers = pointers.iter().flatten();
    let mut total = of_grid;
    if given.is_empty() {
        if let Some(pointer) = pointers.next().filter(|_| of_grid == 0) {
            let why = format_args!(
                "needs shared memory for `{}`: pass Shared(bytes) in its place, or use Grid::shared",
                pointer.declaration
            );
            return refuse(kernel, why);
        }
    } else if of_grid > 0 {
        return refuse(kernel, "is given shared memory by both Grid::shared and Shared: use one");
    }
    for &SharedArgument { place, bytes } in given {
        // The drivers refuse a pointer to no memory.
        if let Some(pointer) = pointers.next().filter(|_| bytes == 0) {
            let why = format_args!(
                "needs at least 1 byte of shared memory for `{}`, and argument {place} is Shared(0)",
                pointer.declaration
            );
            return refuse(kernel, why);
        }
        total = total.saturating_add(bytes.checked_next_multiple_of(*grain).unwrap_or(usize::MAX));
    }
    if total > *most {
        let why = format_args!("takes at most {most} bytes of shared memory in all, not {total}");
        return refuse(kernel, why);
    }
    Ok(total)
}
