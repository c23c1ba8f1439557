//! Both ends of running a trial in a child process.
//!
//! The parent names the trial in a variable. The child answers with its exit code, and with the
//! reason for a skip or a failure on its output.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use crate::context::{Context, Stop};
use crate::{Mode, Trial, Verdict, cases, kernels, rig};

/// Holds `<device> <trial>`, and for a rerun ` <step>`.
const REQUEST: &str = "WAKELINE_CONFORMANCE_TRIAL";
const SKIPPED: u8 = 77;
/// Starts the last line of a case that has returned, so that exiting early is no pass.
const ENDED: &str = "case ended:";

pub(crate) struct Ended {
    pub verdict: Verdict,
    pub stderr: String,
}

/// If this process was started to run a trial, runs it and gives the code for `main` to return.
pub fn serve() -> Option<ExitCode> {
    let request = env::var(REQUEST).ok()?;
    let outcome = match parse(&request) {
        Some(context) => (context.trial.case.run)(&context).and_then(|()| rig::check_rules()),
        None => Err(Stop::Fail(format!("{REQUEST} names no trial: {request:?}"))),
    };
    let (code, reason) = match outcome {
        Ok(()) => {
            crate::vulkan::settle();
            (0, String::new())
        }
        Err(Stop::Skip(reason)) => (SKIPPED, reason),
        // HIP has no form that is built beforehand for every GPU, as PTX is.
        Err(Stop::Fail(reason)) if reason.contains("needs hiprtc") => {
            kernels::missing_compiler().map_or((1, reason), |why| (SKIPPED, why))
        }
        Err(Stop::Fail(reason)) => (1, reason),
    };
    println!("{ENDED} {reason}");
    Some(code.into())
}

/// Whether this process runs a trial on that back end.
pub(crate) fn is_on(backend: &str) -> bool {
    env::var(REQUEST).is_ok_and(|request| request.split(':').next() == Some(backend))
}

fn parse(request: &str) -> Option<Context> {
    let mut words = request.splitn(3, ' ');
    let (device, name) = (words.next()?.to_owned(), words.next()?);
    let modes = |case| Mode::ALL.map(|mode| Trial { case, device: device.clone(), mode });
    let trial = cases::all().flat_map(modes).find(|trial| trial.name() == name)?;
    Some(Context { trial, step: words.next().map(Into::into) })
}

pub(crate) fn run(
    trial: &Trial,
    step: Option<&str>,
    variables: &[(&str, &OsStr)],
    limit: Duration,
) -> Ended {
    let attempt = || -> io::Result<Ended> {
        if step.is_none() && env::var_os(REQUEST).is_some() {
            return Err(io::Error::other("main must begin with wakeline_conformance::serve"));
        }
        // Files, as a pipe could fill up or be kept open by a process that the case left behind.
        let folder = tempfile::tempdir()?;
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.path().join(name));
        let step = step.map(|step| format!(" {step}")).unwrap_or_default();
        let mut command = Command::new(env::current_exe()?);
        if !crate::is_matrix() {
            command.env_remove("WAKELINE_WAIT");
        }
        let child = command
            .env(REQUEST, format!("{} {}{step}", trial.device, trial.name()))
            .env_remove("WAKELINE_DEVICE")
            .envs(variables.iter().copied())
            .stdin(Stdio::null())
            .stdout(File::create(&stdout)?)
            .stderr(File::create(&stderr)?)
            .spawn()?;
        let status = watch(child, limit)?;
        let text = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let (stdout, stderr) = (text(stdout)?, text(stderr)?);
        let reason = stdout.rsplit_once(ENDED).map(|(_, reason)| reason.trim());
        let failed = |what: &str| Verdict::Failed(format!("{what}\n{stderr}").trim().into());
        let verdict = match (&status, status.as_ref().ok().and_then(ExitStatus::code), reason) {
            (Err(threads), ..) => {
                failed(&format!("hung: the watchdog ended it after {limit:.0?}\n{threads}"))
            }
            // Vulkan's validation layer prints there, and changes no result.
            _ if stdout.contains("Validation ") => failed(&stdout),
            // A sanitizer's report changes no exit code in a forked child, or during the exit.
            _ if stderr.contains("Sanitizer") => failed("a sanitizer has made a report"),
            (_, Some(0), Some(_)) => Verdict::Passed,
            (_, Some(code), Some(why)) if code == SKIPPED.into() => Verdict::Skipped(why.into()),
            (_, Some(1), Some(why)) => failed(why),
            (Ok(status), _, Some(_)) => failed(&format!("after main returned: {status}")),
            (Ok(status), ..) => failed(&format!("the case ended with {status}")),
        };
        Ok(Ended { verdict, stderr })
    };
    attempt().unwrap_or_else(|error| Ended {
        verdict: Verdict::Failed(format!("cannot run the case's process: {error}")),
        stderr: String::new(),
    })
}

/// If the child had to be killed, gives what its threads were doing in place of a status.
fn watch(mut child: Child, limit: Duration) -> io::Result<Result<ExitStatus, String>> {
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some(status) = child.try_wait()? {
            return Ok(Ok(status));
        }
        thread::sleep((start.elapsed() / 16).min(limit / 1000).max(Duration::from_millis(1)));
    }
    let threads = wakeline_meter::threads_of(child.id()).join("\n");
    child.kill()?;
    child.wait().map(|_| Err(threads))
}
