//! Other programs: finding them, and running them to their end.

use std::env;
use std::ffi::OsStr;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use super::{PATIENCE, ms};

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn assert_exit(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    /// One plain line on standard error, with all of `words` in it.
    #[track_caller]
    pub fn assert_complains(&self, code: i32, words: &[&str]) {
        self.assert_exit(code);
        assert_eq!(self.stderr.lines().count(), 1, "{self:#?}");
        assert!(
            words.iter().all(|word| self.stderr.contains(word)),
            "{words:?} in {self:#?}"
        );
    }
}

/// A command that inherits no proxy, trust or Courtesy variable from whoever runs the tests.
pub fn bare(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", env::var_os("PATH").unwrap())
        .stdin(Stdio::null());
    command
}

pub fn finish(command: &mut Command) -> Finished {
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    command
        .stdout(files[0].try_clone().unwrap())
        .stderr(files[1].try_clone().unwrap());
    let (mut child, start) = (command.spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() && start.elapsed() < 3 * PATIENCE {
        std::thread::sleep(ms(10));
    }
    child.kill().unwrap();
    let code = child.wait().unwrap().code();
    let [stdout, stderr] = files.map(|mut file| {
        let mut text = String::new();
        file.rewind()
            .and_then(|()| file.read_to_string(&mut text))
            .unwrap();
        text
    });
    Finished {
        code,
        stdout,
        stderr,
    }
}

/// `name`, if it runs with `probe`. Otherwise the test is skipped aloud, or fails when
/// `E2E_REQUIRE_CLIENTS` is set.
pub fn program(name: &str, probe: &[&str]) -> Option<String> {
    if bare(name)
        .args(probe)
        .output()
        .is_ok_and(|output| output.status.success())
    {
        return Some(name.to_owned());
    }
    let missing = format!("`{name} {}` does not work here", probe.join(" "));
    assert!(env::var_os("E2E_REQUIRE_CLIENTS").is_none(), "{missing}");
    // Not `eprintln!`, which the harness would swallow.
    let note = format!(
        "skipped {}: {missing}\n",
        std::thread::current().name().unwrap()
    );
    io::stderr().write_all(note.as_bytes()).unwrap();
    None
}

/// A Python that has `module`: the one in `E2E_PYTHON`, or `python3`.
pub fn python(module: &str) -> Option<String> {
    let name = env::var("E2E_PYTHON").unwrap_or("python3".into());
    program(&name, &["-c", &format!("import {module}")])
}
