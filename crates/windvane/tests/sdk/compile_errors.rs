//! Each program in `tests/compile_errors` is refused where it says, and in those words.
//!
//! A `//~` comment is a part of the error of the nearest line of code above it. No other line may have an error.

use std::{collections::BTreeMap, env, fs, path::Path, process::Command};

use serde_json::Value;

#[test]
fn undeclared_use_is_a_compile_error_that_says_what_to_add() {
    for name in ["bad_attributes", "one_of_several", "undeclared_access", "wrong_kind"] {
        let program = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/compile_errors/{name}.rs"));
        let source = fs::read_to_string(&program).unwrap();
        let (wanted, errors) = (wanted(&source), errors(&program));
        assert!(errors.keys().eq(wanted.keys()), "{name} has errors on other lines: {errors:#?}");
        for (line, parts) in wanted {
            for part in parts {
                assert!(errors[&line].contains(part), "{name}:{line} lacks {part:?}:\n{}", errors[&line]);
            }
        }
    }
}

fn wanted(source: &str) -> BTreeMap<u64, Vec<&str>> {
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    let mut code = 0;
    for (number, line) in (1..).zip(source.lines()) {
        match line.trim_start().strip_prefix("//~ ") {
            Some(part) => wanted.entry(code).or_default().push(part),
            None => code = number,
        }
    }
    wanted
}

/// What rustc says of each line, without the paths of the SDK's types, which it prints or not as it sees fit.
///
/// It gets the SDK that cargo built last, beside this test. A build of its own, as trybuild makes, takes minutes.
fn errors(program: &Path) -> BTreeMap<u64, String> {
    let built = env::current_exe().unwrap().parent().unwrap().to_owned();
    let sdk = fs::read_dir(&built)
        .unwrap()
        .map(Result::unwrap)
        .filter(|file| {
            file.file_name()
                .to_str()
                .is_some_and(|name| name.starts_with("libwindvane-") && name.ends_with(".rlib"))
        })
        .max_by_key(|file| file.metadata().unwrap().modified().unwrap())
        .unwrap();
    let out = tempfile::tempdir().unwrap();
    let output = Command::new("rustc")
        .args(["--edition=2024", "--emit=metadata", "--error-format=json", "--allow=warnings"])
        .arg(format!("--extern=windvane={}", sdk.path().display()))
        .arg(format!("-Ldependency={}", built.display()))
        .arg(format!("--out-dir={}", out.path().display()))
        .arg(program)
        .output()
        .unwrap();

    let mut errors = BTreeMap::<_, String>::new();
    for error in serde_json::Deserializer::from_slice(&output.stderr).into_iter::<Value>().map(Result::unwrap)
    {
        let Some(span) = error["spans"].as_array().unwrap().iter().find(|span| span["is_primary"] == true)
        else {
            continue;
        };
        let said = errors.entry(span["line_start"].as_u64().unwrap()).or_default();
        for message in [&error].into_iter().chain(error["children"].as_array().unwrap()) {
            *said += &message["message"]
                .as_str()
                .unwrap()
                .replace("windvane::prelude::", "")
                .replace("windvane::Eviction", "Eviction");
            said.push('\n');
        }
    }
    errors
}
