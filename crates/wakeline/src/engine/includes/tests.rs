//! Holds the pasted text against a real preprocessor, on random sets of headers.

use std::fs;
use std::path::Path;
use std::process::Command;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const HEADERS: usize = 5;

/// The words that the system's preprocessor makes of `file`, or `None` if it refuses it.
fn preprocessed(folder: &Path, file: &str) -> Option<Vec<String>> {
    let mut cpp = Command::new("cpp");
    let output = cpp
        .current_dir(folder)
        .args(["-P", "-w", "-Wfatal-errors", "-fmax-include-depth=40", file])
        .output();
    let output = output.expect("a C preprocessor is installed");
    let words = String::from_utf8_lossy(&output.stdout);
    output.status.success().then(|| words.split_whitespace().map(String::from).collect())
}

fn pasted(source: &str, headers: impl IntoIterator<Item = (String, String)>) -> Result<String> {
    let mut code = Code::default();
    code.forms.insert(Language::Msl, Arc::new(source.into()));
    code.headers.extend(headers.into_iter().map(|(name, text)| (name, Arc::new(text.into()))));
    resolve(&mut code, Language::Msl)?;
    Ok(String::from_utf8_lossy(&code.forms[&Language::Msl]).into())
}

/// Lines that include headers, change macros and show where they are, within conditions.
fn lines() -> impl Strategy<Value = String> {
    let line = prop_oneof![
        6 => (0..HEADERS).prop_map(|n| format!("#include \"{n}.h\"\n")),
        3 => Just("__FILE__ __LINE__\n".to_owned()),
        1 => (0..HEADERS).prop_map(|n| format!("/* a\n */ # include \\\n \"{n}.h\" /* b\n */\n")),
        1 => Just("// \\\n#include \"0.h\"\n'\"' /*\n#include \"1.h\"\n*/\n".to_owned()),
        1 => (0..2).prop_map(|n| format!("#define M{n}\n")),
        1 => prop_oneof![Just("#undef M0\n".to_owned()), Just("#undef G0\n".to_owned())],
    ];
    let tree = line.prop_recursive(2, 8, 3, |inner| {
        let condition = prop::sample::select(&["if 0", "if 1", "ifdef M0", "ifndef M1"][..]);
        (condition, vec(inner.clone(), 0..3), prop::option::of(inner)).prop_map(
            |(condition, then, other)| {
                let other = other.map(|other| format!("#else\n{other}")).unwrap_or_default();
                format!("#{condition}\n{}{other}#endif\n", then.concat())
            },
        )
    });
    vec(tree, 1..4).prop_map(|lines| lines.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    #[cfg_attr(not(target_os = "linux"), ignore = "needs GNU cpp")]
    fn pasting_changes_no_word_file_or_line(source in lines(), headers in vec((0..6, lines()), HEADERS)) {
        let header = |(n, (guard, body)): (usize, &(i32, String))| {
            // The comment keeps GNU cpp from taking two headers with the same text for one.
            let text = match guard {
                0 | 1 => format!("#pragma once\n{body}// {n}\n"),
                2 => format!("#ifndef G{n}\n#define G{n}\n{body}#endif\n"),
                3 => format!("#if !defined(G{n})\n#define G{n} 1\n#pragma once\n{body}#endif\n__LINE__ // {n}\n"),
                4 => format!("#ifndef SHARED\n#define SHARED\n{body}#endif\n"),
                _ => "__FILE__\n".into(),
            };
            (format!("{n}.h"), text)
        };
        let (headers, folder) = (Vec::from_iter(headers.iter().enumerate().map(header)), tempfile::tempdir()?);
        // Guards that are undefined or shared within a cycle can make the text too large, or too deep.
        let Ok(text) = pasted(&source, headers.clone()) else { return Err(TestCaseError::reject("too large")) };
        fs::write(folder.path().join("pasted"), &text)?;
        fs::write(folder.path().join("program_source"), &source)?;
        headers.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
        let Some(expected) = preprocessed(folder.path(), "program_source") else {
            return Err(TestCaseError::reject("it includes itself for ever"));
        };
        headers.iter().try_for_each(|(name, _)| fs::remove_file(folder.path().join(name)))?;
        prop_assert_eq!(preprocessed(folder.path(), "pasted"), Some(expected));
    }
}

#[test]
fn headers_that_all_include_each_other_are_pasted_in_full_once() -> Result<()> {
    let all = String::from_iter((0..30).map(|n| format!("#include <{n}.h>\n")));
    for guard in [
        "#pragma once\n@",
        "#ifndef G$\n#define G$\n@#endif",
        "#ifndef G$\n#define G$\n#pragma once\n@#endif",
    ] {
        let header = |n| guard.replace('$', &format!("{n}")).replace('@', &format!("{all}body\n"));
        let text = pasted(&all, (0..30).map(|n| (format!("{n}.h"), header(n))))?;
        assert_eq!(text.matches("body").count(), 30, "{guard}");
    }
    Ok(())
}

#[test]
fn a_chain_with_no_end_stops_at_an_error() -> Result<()> {
    let text = pasted("#include <a.h>", [("a.h".into(), "#include <a.h>".into())])?;
    assert!(text.contains("#error \"a.h includes itself"), "{text}");
    let chain = (0..5000).map(|n| (format!("{n}.h"), format!("#include <{}.h>", n + 1)));
    assert!(
        pasted("#include <0.h>", chain)?.contains("#error \"200.h is more than 200 includes deep")
    );
    Ok(())
}

#[test]
fn a_source_with_no_macro_or_header_is_left_as_it_is() -> Result<()> {
    let source = "#include <metal_stdlib>\r\nkernel void k() {}";
    assert_eq!(pasted(source, [])?, source);
    Ok(())
}

#[test]
fn a_number_is_a_literal_of_its_own_type() -> Result<()> {
    let values = [
        1f32.into(),
        1e-7f32.into(),
        1e21.into(),
        f32::NEG_INFINITY.into(),
        f64::NAN.into(),
        (-3i8).into(),
    ];
    let defines = values.into_iter().zip('a'..).map(|(value, name)| (name.into(), value)).collect();
    let literals = Vec::from_iter(macros::of(&defines)?.into_iter().map(|(_, value)| value));
    assert_eq!(literals, ["1.0f", "1e-7f", "1e21", "(-1.0f / 0.0f)", "(0.0 / 0.0)", "-3"]);
    Ok(())
}
