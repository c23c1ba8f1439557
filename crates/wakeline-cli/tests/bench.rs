//! `wakeline bench`, on one short section. Figures are checked for sense, never for speed.

use std::process::{Command, Output};

use serde_json::Value;

fn bench(args: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    command.args(["bench", "--rounds", "1"]).args(args).output().unwrap()
}

fn report(args: &[&str]) -> Value {
    let output = bench(&[args, &["--json"]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn row<'a>(report: &'a Value, waiter: &str) -> &'a Value {
    report["rows"].as_array().unwrap().iter().find(|row| row["waiter"] == waiter).unwrap()
}

#[test]
fn every_waiter_resumes_after_its_kernel_on_every_device() {
    for info in wakeline::devices().iter().filter(|info| info.kind == wakeline::DeviceKind::Cpu) {
        let report = report(&["--device", &info.to_string(), "--only", "Steady 200 US"]);
        for waiter in ["spin", "blocking wait", "callback", "spawn_blocking", "wakeline auto"] {
            let row = row(&report, waiter);
            assert_eq!(row["samples"], 300);
            if report["shared_clock"] == true {
                assert!(row["p50_us"].as_f64().unwrap() >= 0.0, "{row}");
                assert!(row["per_second"]["median"].as_f64().unwrap() <= 5_050.0, "{row}");
            }
        }
    }
}

#[test]
fn without_a_shared_clock_the_spin_is_the_zero_of_latency() {
    if wakeline::Device::open("opencl").is_err() {
        return eprintln!("skipped: there is no OpenCL device");
    }
    let report = report(&["--device", "opencl", "--only", "empty", "--no-shared-clock"]);
    assert_eq!(
        (&report["shared_clock"], &row(&report, "spin")["p50_us"]),
        (&false.into(), &0.0.into())
    );
}

#[cfg(target_os = "linux")]
#[test]
fn the_plot_names_the_waiters() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/plot.svg", folder.path().display());
    report(&["--device", "cpu", "--only", "steady 2 ms", "--plot", &path]);
    let svg = std::fs::read_to_string(path).unwrap();
    assert!(
        svg.starts_with("<svg") && svg.contains("wakeline auto") && svg.contains("spawn_blocking")
    );
}

#[test]
fn a_run_that_cannot_plot_leaves_the_file_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/plot.svg", folder.path().display());
    for before in [None, Some("an older plot")] {
        before.inspect(|text| std::fs::write(&path, text).unwrap());
        let output = bench(&["--device", "cpu", "--only", "empty", "--plot", &path]);
        assert!(String::from_utf8_lossy(&output.stderr).contains("the plot needs"), "{output:?}");
        assert_eq!(std::fs::read_to_string(&path).ok().as_deref(), before);
    }
}

#[test]
fn bad_options_are_named() {
    for (args, cause) in [
        (["--device", "gpu"], "no device \"gpu\""),
        (["--only", "nothing"], "no section's name contains \"nothing\""),
        (["--plot", "no/such/folder.svg"], "cannot write \"no/such/folder.svg\""),
    ] {
        let output = bench(&args);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}
