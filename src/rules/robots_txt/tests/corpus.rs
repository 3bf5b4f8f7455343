//! Public robots.txt files with known verdicts, read from the folder in `ROBOTS_CASES_DIR`.

use std::io::Write;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{allows, rules};
use crate::rules::target::Target;

fn cases(name: &str) -> Option<(PathBuf, Vec<Value>)> {
    let Some(folder) = std::env::var_os("ROBOTS_CASES_DIR").map(PathBuf::from) else {
        // Not `eprintln!`, which the harness would swallow.
        writeln!(
            std::io::stderr(),
            "skipped {name}: ROBOTS_CASES_DIR is not set"
        )
        .unwrap();
        return None;
    };
    let lines = std::fs::read_to_string(folder.join(name)).unwrap();
    let cases: Vec<Value> = lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(!cases.is_empty());
    Some((folder, cases))
}

fn text<'a>(case: &'a Value, field: &str) -> &'a str {
    case[field].as_str().unwrap()
}

#[test]
fn the_specification_cases_pass() {
    let Some((_, mut cases)) = cases("spec-cases.jsonl") else {
        return;
    };
    cases.retain(|case| {
        let file = BASE64_STANDARD.decode(text(case, "robots_b64")).unwrap();
        let target = Target::parse(text(case, "url")).unwrap();
        let rules = rules(file, text(case, "agent"));
        (target.is_robots_txt() || allows(&rules, target.path.as_str())) != case["allowed"]
    });
    assert!(cases.is_empty(), "wrong verdicts: {cases:#?}");
}

#[test]
fn real_files_get_the_reference_verdicts() {
    let Some((folder, cases)) = cases("site-cases.jsonl") else {
        return;
    };
    let mut wrong = Vec::new();
    for case in &cases {
        let (site, agent) = (text(case, "file"), text(case, "agent"));
        let rules = rules(
            std::fs::read(folder.join("sites").join(site)).unwrap(),
            agent,
        );
        for verdict in ["allow", "deny"] {
            let paths = case[verdict].as_array().unwrap().iter();
            wrong.extend(
                paths
                    .filter(|path| allows(&rules, path.as_str().unwrap()) != (verdict == "allow"))
                    .map(|path| format!("{site} should {verdict} {path} for {agent}")),
            );
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
