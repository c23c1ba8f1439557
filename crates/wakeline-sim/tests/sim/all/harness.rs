//! Runs each test in a child process on the simulator, under a watchdog.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use wakeline_sim::{BREACH, Setup};

use super::raw::Api;

/// Names the test that this process is to run.
pub const REQUEST: &str = "WAKELINE_SIM_TEST";
const ENDED: &str = "test ended";
const SKIPPED: &str = "test skipped:";
const WATCHDOG_SECONDS: u32 = 150;

pub struct Test {
    name: String,
    /// Or the tool that is missing.
    setup: Result<Setup, String>,
    body: Box<dyn FnOnce()>,
    end: End,
}

/// How a test's process must end. The text is part of the simulator's last message.
#[derive(Clone, Copy, Debug)]
enum End {
    Success,
    Breach(&'static str),
    Crash(&'static str),
}

impl Test {
    pub fn on(&mut self, settings: &str) -> &mut Self {
        self.with(Ok(Setup::new(settings)))
    }

    pub fn with(&mut self, setup: Result<Setup, String>) -> &mut Self {
        self.setup = setup;
        self
    }

    pub fn breaches(&mut self, message: &'static str) -> &mut Self {
        self.end = End::Breach(message);
        self
    }

    pub fn crashes(&mut self, message: &'static str) -> &mut Self {
        self.end = End::Crash(message);
        self
    }
}

#[derive(Default)]
pub struct Tests(Vec<Test>);

impl Tests {
    pub fn add(&mut self, name: impl ToString, body: impl FnOnce() + 'static) -> &mut Test {
        let (name, body) = (name.to_string(), Box::new(body));
        self.0.push(Test { name, setup: Ok(Setup::default()), body, end: End::Success });
        self.0.last_mut().unwrap()
    }

    pub fn add_for(&mut self, api: Api, name: &str, body: impl FnOnce(Api) + 'static) -> &mut Test {
        self.add(format!("{api}::{name}"), move || body(api))
    }

    pub fn run(self) -> ExitCode {
        let Ok(name) = env::var(REQUEST) else {
            let trial = |Test { name, setup, end, .. }| {
                Trial::ignorable_test(String::clone(&name), move || judge(&name, setup, end))
            };
            let trials = self.0.into_iter().map(trial).collect();
            return libtest_mimic::run(&Arguments::from_args(), trials).exit_code();
        };
        wind_watchdog();
        let test = self.0.into_iter().find(|test| test.name == name).expect("a known test");
        if catch_unwind(AssertUnwindSafe(test.body)).is_err() {
            return ExitCode::FAILURE;
        }
        println!("{ENDED}");
        ExitCode::SUCCESS
    }
}

/// Gives this process its full time again, from now.
pub fn wind_watchdog() {
    // SAFETY: no precondition. The signal ends the process.
    unsafe { libc::alarm(WATCHDOG_SECONDS) };
}

fn judge(name: &str, setup: Result<Setup, String>, end: End) -> Result<Completion, Failed> {
    let setup = match setup {
        Ok(setup) => setup,
        Err(why) if env::var("CI").is_ok_and(|ci| ci.eq_ignore_ascii_case("true")) => {
            return Err(why.into());
        }
        Err(why) => return Ok(Completion::ignored_with(why)),
    };
    let (installed, mut command) = (setup.install()?, Command::new(env::current_exe()?));
    let output = installed.apply(&mut command).env(REQUEST, name).output()?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if let Some((_, why)) = stdout.split_once(SKIPPED) {
        return Ok(Completion::ignored_with(why.trim()));
    }
    let passed = match end {
        End::Breach(message) => output.status.code() == Some(BREACH) && stderr.contains(message),
        End::Crash(message) => {
            output.status.signal() == Some(libc::SIGABRT) && stderr.contains(message)
        }
        End::Success => output.status.success() && stdout.contains(ENDED) && stderr.is_empty(),
    };
    match passed {
        true => Ok(Completion::Completed),
        false => Err(format!("{} (expected: {end:?})\n{stdout}{stderr}", output.status).into()),
    }
}

pub fn skip(why: &str) -> ! {
    println!("{SKIPPED} {why}");
    std::process::exit(0)
}

/// Waits for something that another thread is about to do.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Whether the thread of this name is asleep, once there is one.
pub fn is_asleep(name: &str) -> Option<bool> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut stats = tasks.filter_map(|task| fs::read_to_string(task.path().join("stat")).ok());
    stats.find_map(|stat| Some(stat.split_once(&format!("({name}) "))?.1.starts_with('S')))
}
