//! The versions and settings that need no driver to read. Nothing here names the machine or its user.

use serde_json::{Map, Value, json};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// The variables that change which devices there are, or how they behave. Others may hold secrets.
const VARIABLES: [&str; 12] = [
    "WAKELINE_DEVICE",
    "WAKELINE_SIM",
    "WAKELINE_WAIT",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_MAX_HW_QUEUES",
    "POCL_MAX_PTHREAD_COUNT",
    "LP_NUM_THREADS",
    "VK_INSTANCE_LAYERS",
];

/// Files whose first line is worth having, where they exist.
const FILES: [(&str, &str); 3] = [
    ("nvidia_kernel_driver", "/proc/driver/nvidia/version"),
    ("amdgpu_kernel_driver", "/sys/module/amdgpu/version"),
    ("clock_source", "/sys/devices/system/clocksource/clocksource0/current_clocksource"),
];

pub fn describe(cores: usize) -> Map<String, Value> {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::everything()));
    let facts = [
        ("wakeline", json!(env!("CARGO_PKG_VERSION"))),
        ("optimised_build", json!(!cfg!(debug_assertions))),
        ("system", json!(System::long_os_version())),
        ("kernel", json!(System::kernel_version())),
        ("architecture", json!(std::env::consts::ARCH)),
        ("processor", json!(system.cpus().first().map(|cpu| cpu.brand().trim()))),
        ("cores", json!(cores)),
        ("load_at_start", json!(System::load_average().one)),
        ("memory_bytes", json!(system.total_memory())),
    ];
    let files = FILES.into_iter().filter_map(|(name, path)| {
        Some((name, json!(std::fs::read_to_string(path).ok()?.lines().next()?)))
    });
    let variables = VARIABLES
        .into_iter()
        .filter_map(|name| Some((name, json!(std::env::var_os(name)?.to_string_lossy()))));
    facts.into_iter().chain(files).chain(variables).map(|(name, it)| (name.into(), it)).collect()
}
