//! `wakeline bench`, on one short section. Figures are checked for sense, never for speed.

use std::process::{Command, ExitCode, Output};

use libtest_mimic::{Arguments, Completion, Trial};
use serde_json::Value;

fn main() -> ExitCode {
    macro_rules! test {
        ($body:ident, $lack:expr) => {
            Trial::ignorable_test(stringify!($body), || Ok(unless($lack, $body)))
        };
    }
    let tests = vec![
        test!(every_waiter_resumes_after_its_kernel_on_every_device, None),
        test!(without_a_shared_clock_the_spin_is_the_zero_of_latency, lack_of_opencl()),
        test!(the_plot_names_the_waiters, lack_of_cpu_times()),
        test!(a_run_that_cannot_plot_leaves_the_file_as_it_was, None),
        test!(the_tables_have_the_last_run_and_mark_each_miss, None),
        test!(bad_options_are_named, None),
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}

/// Runs a test, or skips it for what the machine lacks.
fn unless(lack: Option<String>, test: fn()) -> Completion {
    lack.map(Completion::ignored_with).unwrap_or_else(|| {
        test();
        Completion::Completed
    })
}

/// `CI=true` requires OpenCL, so there its absence fails the test.
fn lack_of_opencl() -> Option<String> {
    let is_required = std::env::var("CI").is_ok_and(|ci| ci.eq_ignore_ascii_case("true"));
    wakeline::Device::open("opencl").err().filter(|_| !is_required).map(|why| why.to_string())
}

fn lack_of_cpu_times() -> Option<String> {
    (!cfg!(target_os = "linux")).then(|| "only Linux tells each thread's CPU time".into())
}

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

fn without_a_shared_clock_the_spin_is_the_zero_of_latency() {
    let report = report(&["--device", "opencl", "--only", "empty", "--no-shared-clock"]);
    assert_eq!(
        (&report["shared_clock"], &row(&report, "spin")["p50_us"]),
        (&false.into(), &0.0.into())
    );
}

fn the_plot_names_the_waiters() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/plot.svg", folder.path().display());
    report(&["--device", "cpu", "--only", "steady 2 ms", "--plot", &path]);
    let svg = std::fs::read_to_string(path).unwrap();
    assert!(
        svg.starts_with("<svg") && svg.contains("wakeline auto") && svg.contains("spawn_blocking")
    );
}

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

fn the_tables_have_the_last_run_and_mark_each_miss() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/tables.md", folder.path().display());
    let run = |only| report(&["--device", "cpu", "--only", only, "--tables", &path]);
    let (_, last) = (run("empty"), run(" Empty\n"));
    let page = std::fs::read_to_string(&path).unwrap();
    let lines = |start: &str| Vec::from_iter(page.lines().filter(|line| line.starts_with(start)));
    assert_eq!(lines("## "), ["## cpu:0, only \"Empty\""]);
    let rate = row(&last, "spin")["per_second"]["median"].as_f64().unwrap();
    let written: f64 = lines("| spin |")[0].split('|').nth(4).unwrap().trim().parse().unwrap();
    assert!((written - rate).abs() <= 0.5, "{rate} is not in {page}");
    let targets = last["targets"].as_array().unwrap();
    assert!(!targets.is_empty());
    for target in targets {
        let [section, figure] = ["section", "figure"].map(|key| target[key].as_str().unwrap());
        let line = lines(&format!("| {section} | {figure} |"))[0];
        assert_eq!(line.contains('✗'), target["met"] == false, "{line}");
    }
}

fn bad_options_are_named() {
    for (args, cause) in [
        (["--device", "gpu"], "no device \"gpu\""),
        (["--only", "nothing"], "no section's name contains \"nothing\""),
        (["--plot", "no/such/folder.svg"], "cannot write \"no/such/folder.svg\""),
        (["--tables", "no/such/folder.md"], "cannot write \"no/such/folder.md\""),
    ] {
        let output = bench(&args);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}
