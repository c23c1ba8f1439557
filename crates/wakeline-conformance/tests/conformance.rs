//! Runs the suite on every device that is present.
//!
//! An absent back end is a skip, unless `WAKELINE_REQUIRE` lists it. `CI=true` requires OpenCL and Vulkan.

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use wakeline_conformance::Verdict;

fn required() -> Vec<String> {
    let mut names = env::var("WAKELINE_REQUIRE").unwrap_or_default().to_lowercase();
    if env::var("CI").is_ok_and(|ci| ci.eq_ignore_ascii_case("true")) {
        names += ",opencl,vulkan";
    }
    names.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect()
}

fn test(name: String, run: impl FnOnce() -> Verdict + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || match run() {
        Verdict::Passed => Ok(Completion::Completed),
        Verdict::Skipped(reason) => Ok(Completion::ignored_with(reason)),
        Verdict::Failed(reason) => Err(reason.into()),
        other => Err(format!("{other:?}").into()),
    })
}

fn main() -> ExitCode {
    if let Some(code) = wakeline_conformance::serve() {
        return code;
    }
    let (backends, required, mut tests) = (wakeline::backends(), required(), Vec::new());
    for name in required.iter().filter(|name| backends.iter().all(|known| known.name != *name)) {
        let verdict = Verdict::Failed(format!("WAKELINE_REQUIRE names no back end: {name:?}"));
        tests.push(test(format!("{name}::is_present"), || verdict));
    }
    for backend in backends {
        let verdict = match &backend.devices {
            Ok(_) => Verdict::Passed,
            Err(why) if required.iter().any(|name| name == backend.name) => {
                Verdict::Failed(format!("{} is required, but absent: {why}", backend.name))
            }
            Err(why) => Verdict::Skipped(why.to_string()),
        };
        tests.push(test(format!("{}::is_present", backend.name), || verdict));
        for trial in backend.devices.iter().flatten().flat_map(wakeline_conformance::trials) {
            tests.push(test(format!("{}::{}", trial.device(), trial.name()), move || trial.run()));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}
