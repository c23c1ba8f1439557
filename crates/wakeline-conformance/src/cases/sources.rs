//! Macros, headers and flags reach the compiler of each C language, as people write and save them.

use std::fs;

use super::prelude::*;

cases! {
    Once => [
        headers_nest_and_are_guarded,
        a_folder_is_searched_however_it_is_named_and_saved,
        a_log_has_the_users_files_and_lines,
        a_define_stays_one_value,
        options_reach_only_their_own_compiler,
        headers_and_defines_are_within_the_limits,
        a_mistaken_call_is_named,
        a_back_end_says_what_it_lacks,
    ],
}

/// `head`, and then the kernel `answer`, which stores `value`. It compiles only if that is `expected`.
fn answering(head: &str, value: &str, expected: u32) -> Source {
    let body =
        format!("{{ typedef char check[({value}) == {expected} ? 1 : -1]; y[0] = {value}; }}");
    let cuda = format!("{head}\n__global__ void answer(unsigned *y) {body}");
    Source::new()
        .cuda(&cuda)
        .hip(&cuda)
        .opencl(format!("{head}\nkernel void answer(global uint *y) {body}"))
        .msl(format!("{head}\nkernel void answer(device unsigned *y [[buffer(0)]]) {body}"))
}

fn open(cx: &Context) -> Outcome<Device> {
    let (device, _) = cx.open()?;
    match device.info().backend {
        "cpu" | "vulkan" => skip("it compiles no C language"),
        _ => Ok(device),
    }
}

#[track_caller]
fn builds(device: &Device, source: Source) {
    let kernel = block_on(device.build(source)).and_then(|program| program.kernel("answer"));
    kernel.unwrap_or_else(|error| panic!("{error}"));
}

/// Expects a log that has `no_such_name` at this line of a file whose name ends with `file`.
#[track_caller]
fn points_at(device: &Device, source: Source, file: &str, line: usize) {
    let place = match device.info().backend {
        "cuda" => format!("{file}({line})"),
        _ => format!("{file}:{line}:"),
    };
    fails(block_on(device.build(source)), Build, &["no_such_name", &place]);
}

fn headers_nest_and_are_guarded(cx: &Context) -> Outcome {
    let device = open(cx)?;
    let head = r#"
        #if 0
        #include "absent.h"
        #include "lib/once.h"
        #include "open.h"
        #endif
        // #include "never.h"
        #include <lib/all.h>
        #  include "./lib/once.h" /* again */
        #include "lib\guarded.h"
        #if !__has_include("top.h") || __has_include(<absent.h>)
        #error wrong
        #endif
        #define ITEM one
        #include "list.h"
        #define ITEM two
        #include "list.h"
        #include CHOSEN
        #include "../outside/of.h""#;
    let source = answering(head, "ONCE + GUARDED + TOP + one + two + PICKED + OUTSIDE", 116)
        .header(
            "lib/all.h",
            "#pragma once\n#include \"once.h\"\n#include \"guarded.h\"\n#include \"../top.h\"",
        )
        .header("lib/once.h", "#pragma once\n#include \"all.h\"\nenum { ONCE = 1 };")
        .header(
            "./lib/guarded.h",
            "#ifndef G\n#define G\n#include <lib/all.h>\nenum { GUARDED = 2 };\n#endif",
        )
        .header("once.h", "#error the one beside its includer comes first")
        .header("top.h", "#error replaced")
        .header("top.h", "#include \"empty.h\"\nenum { TOP = 3 }; // no line end \\")
        .header("empty.h", "")
        .header("open.h", "/* never closed")
        .header("never.h", "#error in a comment")
        .header("list.h", "enum { ITEM = 5 };\n#undef ITEM")
        .header("picked.h", "enum { PICKED = 40 };")
        .header("../outside/of.h", "enum { OUTSIDE = 60 };")
        .define("CHOSEN", "\"picked.h\"");
    builds(&device, source);

    let including =
        |text| block_on(device.build(answering("#include \"a.h\"", "1", 1).header("a.h", text)));
    fails(including("#include \"absent.h\""), Build, &["absent.h", "a.h"]);
    fails(including("/* open"), Build, &["a.h has a comment"]);
    fails(including("#if 1"), Build, &["a.h has an #if with no #endif"]);
    if matches!(device.info().backend, "opencl" | "metal") {
        let open = answering("#include \"a.h\"\n#if 1", "1", 1).header("a.h", "");
        fails(block_on(device.build(open)), Build, &["has an #if with no #endif"]);
    }
    Ok(())
}

fn a_folder_is_searched_however_it_is_named_and_saved(cx: &Context) -> Outcome {
    let (device, root) = (open(cx)?, tempfile::tempdir()?);
    let [first, second] = ["my kernels -D é", "second"].map(|name| root.path().join(name));
    for (folder, name, text) in [
        (
            &first,
            "sub/a.h",
            "#pragma once\n#include \"b.h\"\n#include <c.h>\n#define SUM \\\n (B + C + D)",
        ),
        (&first, "sub/b.h", "#pragma once\n#include \"given.h\"\nenum { B = 1 };"),
        (&first, "given.h", "#error a header that was given comes first"),
        (&first, "bad.h", "\n\nenum { E = no_such_name };"),
        (&second, "sub/a.h", "#error the first folder comes first"),
        (&second, "c.h", "#include \"sub/../sub/b.h\"\nenum { C = 20 };"),
    ] {
        fs::create_dir_all(folder.join("sub"))?;
        fs::write(folder.join(name), format!("\u{feff}{}", text.replace('\n', "\r\n")))?;
    }
    let source =
        |head| answering(head, "SUM", 321).header("given.h", "\u{feff}#define D \\\r\n 300\r\n");
    let good = source("\u{feff}#include \"sub/a.h\"\r\n");
    builds(&device, good.clone().include_dir(&first).include_dir(&second));
    let flags = [format!("-I{}", first.display()), format!("-I{}", second.display())];
    builds(&device, good.clone().options(device.info().backend, flags));
    points_at(&device, source("#include <bad.h>").include_dir(&first), "bad.h", 3);
    let absent = good.include_dir(root.path().join("absent"));
    fails(block_on(device.build(absent)), InvalidInput, &["include_dir", "absent"]);
    Ok(())
}

fn a_log_has_the_users_files_and_lines(cx: &Context) -> Outcome {
    let device = open(cx)?;
    let own = match device.info().backend {
        "opencl" => "source.cl",
        "cuda" => "source.cu",
        "hip" => "source.hip",
        _ => "program_source",
    };
    let source = |head: &str| {
        answering(&head.replace('@', "enum { E = no_such_name };"), "1", 1)
            .define("A", 1)
            .define("B", "two\nlines")
            .header("long.h", "#pragma once\n\n\n\n\n\n\n\n")
            .header(
                "sub/bad.h",
                "\u{feff}#pragma once\r\n#include <long.h>\r\nenum { E = no_such_name };\r\n",
            )
    };
    points_at(&device, source("\n@"), own, 2);
    points_at(&device, source("#include \"long.h\"\n#include \"long.h\" /*\n*/\n@"), own, 4);
    points_at(&device, source("#if 0\n#include \"long.h\"\n#endif\n@"), own, 4);
    points_at(&device, source("#if 0\n#include \"long.h\"\n#else\n@\n#endif"), own, 4);
    points_at(&device, source("#line 70 \"mine.c\"\n#include \"long.h\"\n@"), "mine.c", 71);
    points_at(&device, source("#include \"sub/bad.h\""), "sub/bad.h", 3);
    Ok(())
}

fn a_define_stays_one_value(cx: &Context) -> Outcome {
    let device = open(cx)?;
    let head = "#if defined(SMUGGLED) || !ON || OFF || TILE != 16\n#error wrong\n#endif";
    let value =
        "sizeof(T) + sizeof(TEXT) + SQUARE(TILE) + LINES + sizeof(HALF) + (LEAST < 0) + (MOST > 0)";
    let source = answering(head, value, 2 + 20 + 256 + 3 + 4 + 1 + 1)
        .define("T", "unsigned short")
        .define("TEXT", r#""a \"b\"  'c' -D X //d""#)
        .define("FLAG", "1 -D SMUGGLED")
        .define("DIRECTIVE", "1\n#define SMUGGLED\r#define SMUGGLED")
        .define("TRIGRAPH", "??/")
        .define("LINES", "(1 + // one\r\n 2)\n")
        .define("SQUARE(x)", "((x) * (x))")
        .define("TILE", 8)
        .define(" TILE ", 16usize)
        .define("HALF", 0.5f32)
        .define("LEAST", i64::MIN)
        .define("MOST", u64::MAX)
        .define("ON", true)
        .define("OFF", false)
        .define("7", 1);
    builds(&device, source);
    for (value, why) in
        [("1 /* open", "comment"), ("\"open", "quote"), ("1 \\", "backslash"), ("\0", "NUL")]
    {
        let source = answering("", "1", 1).define("BAD", value);
        fails(block_on(device.build(source)), InvalidInput, &["BAD", why]);
    }
    Ok(())
}

fn options_reach_only_their_own_compiler(cx: &Context) -> Outcome {
    let device = open(cx)?;
    let backend = device.info().backend;
    let others =
        ["cuda", "hip", "metal", "vulkan", "opencl", "cpu"].into_iter().filter(|it| *it != backend);
    let head = "#if ONE != 1 || TWO != 2 || THREE != 3\n#error wrong\n#endif";
    let source = others
        .fold(answering(head, "ONE + TWO + THREE + sizeof(NARROW)", 8), |source, other| {
            source.options(other, ["--bogus"])
        })
        .options(backend.to_uppercase(), ["-DONE", "", "-D TWO=2"])
        .options(format!(" {backend} "), ["-DTHREE=(1 + 2)", "-DNARROW=unsigned short"]);
    builds(&device, source);
    for flags in ["-DA=1 -DB=2", "-DA=1 -O3", "-DA=1 -Werror"] {
        let several = answering("", "1", 1).options(backend, [flags]);
        fails(block_on(device.build(several)), InvalidInput, &[flags, "several flags"]);
    }
    if backend == "opencl" {
        let head = "#if __OPENCL_C_VERSION__ != 110 || !defined(__FAST_RELAXED_MATH__)\n#error wrong\n#endif";
        let with = |flags: &[&str]| answering(head, "1", 1).options("OpenCL", flags);
        builds(&device, with(&["-cl-std=CL1.1", "-cl-fast-relaxed-math"]));
        fails(block_on(device.build(with(&["-cl-std=CL1.1"]))), Build, &["wrong"]);
    }
    Ok(())
}

fn headers_and_defines_are_within_the_limits(cx: &Context) -> Outcome {
    let (device, folder) = (open(cx)?, tempfile::tempdir()?);
    let refuses =
        |source, words: &[&str]| fails(block_on(device.build(source)), InvalidInput, words);
    let including = |times| {
        answering(&format!("enum {{ E =\n{} 1 }};", "#include <a.h>\n".repeat(times)), "1", 1)
    };
    let (deep, nests) = ("1 + ".repeat(17_000), ["nests", "16384"]);
    refuses(including(1).header("a.h", &deep), &nests);
    refuses(including(4).header("a.h", "1 + ".repeat(5_000)), &nests);
    refuses(including(0).define("DEEP", &deep), &nests);
    refuses(including(0).options(device.info().backend, [format!("-DDEEP={deep}")]), &nests);
    fs::write(folder.path().join("a.h"), &deep)?;
    refuses(including(1).include_dir(folder.path()), &nests);
    fs::File::create(folder.path().join("a.h"))?.set_len(257 << 20)?;
    refuses(including(1).include_dir(folder.path()), &["268435456 bytes"]);

    // Each includes the next twice, which is 2^40 times for the last.
    let doubling = |guard: &str| {
        let header = |n| format!("{guard}\n#include <{n}.h>\n#include <{n}.h>");
        let source = answering("#include <0.h>", "1", 1).header("40.h", "");
        (0..40).fold(source, |source, n| source.header(format!("{n}.h"), header(n + 1)))
    };
    refuses(doubling(""), &["100000 times", "guard"]);
    builds(&device, doubling("#pragma once"));
    Ok(())
}

fn a_mistaken_call_is_named(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    for (source, words) in [
        (
            Source::new().options("OpenGL", ["-O2"]),
            ["\"OpenGL\"", "cuda, hip, metal, vulkan, opencl, cpu"],
        ),
        (Source::new().options("cuda", ["-DA\n#define B"]), ["-DA", "one line"]),
        (Source::new().define("A=1 -DB", 2), ["A=1 -DB", "letters"]),
        (Source::new().define("A\n#define B", 2), ["#define B", "letters"]),
        (Source::new().define("", 2), ["define", "letters"]),
        (Source::new().header("a\nb.h", ""), ["b.h", "#include"]),
        (Source::new().instantiate("f<int>; int x"), ["f<int>; int x", "one C++ name"]),
    ] {
        fails(block_on(device.build(source)), InvalidInput, &words);
    }
    Ok(())
}

fn a_back_end_says_what_it_lacks(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let backend = device.info().backend;
    if matches!(backend, "cuda" | "hip") {
        return skip("it has templates, variables and binaries");
    }
    let source = super::nesting::with_body("")
        .instantiate("twice<float>")
        .define("UNUSED", "a b")
        .header("unused.h", "#error unused");
    let program = block_on(device.build(source.clone()))?;
    program.kernel("deep")?;
    fails(program.kernel("twice<float>"), Unsupported, &[backend, "twice<float>"]);
    fails(program.binary(), Unsupported, &[backend, "binary"]);
    // SAFETY: there is no such variable.
    fails(unsafe { program.global::<u32>("table") }, Unsupported, &[backend, "variable"]);
    if backend != "opencl" {
        let flagged = source.options(backend, ["-ffast-math"]);
        fails(block_on(device.build(flagged)), Unsupported, &[backend, "-ffast-math"]);
    }
    Ok(())
}
