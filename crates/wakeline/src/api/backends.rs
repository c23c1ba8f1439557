//! The back ends and devices that are present.

use wakeline_hal::DeviceInfo;

/// A back end, with its devices or the reason why it has none. [`backends`] lists them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendInfo {
    /// Its name, as in a selector.
    pub name: &'static str,
    /// Its devices, or why it is absent.
    pub devices: crate::Result<Vec<DeviceInfo>>,
}

/// Every back end, present or not. This loads the drivers, and may block.
///
/// ```
/// for backend in wakeline::backends() {
///     match backend.devices {
///         Ok(devices) => println!("{}: {} present", backend.name, devices.len()),
///         Err(why) => println!("{}: {why}", backend.name),
///     }
/// }
/// ```
pub fn backends() -> Vec<BackendInfo> {
    let describe = |name| BackendInfo { name, devices: wakeline_hal::list(name) };
    wakeline_hal::NAMES.into_iter().rev().map(describe).collect()
}

/// Every device that is present, starting with `cpu:0`. This loads the drivers, and may block.
///
/// ```
/// assert_eq!(wakeline::devices()[0].to_string(), "cpu:0");
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    backends().into_iter().flat_map(|backend| backend.devices.unwrap_or_default()).collect()
}
