//! Measures how deeply a kernel's text nests, and gives its compiler a stack to match.
//!
//! Compilers recurse over a syntax tree, and overflowing a stack aborts the process. A long sum or
//! `else if` chain is as deep a tree as so many brackets. The measure knows no grammar, only what C,
//! C++ and WGSL have in common, and errs on the deep side.

use std::thread;

use crate::{Result, workers};

/// The most levels in a source.
pub(super) const MOST: usize = 16_384;
/// For what the measure cannot see, such as macros. Only the pages that are used take memory.
const BASE_STACK: usize = 64 << 20;
/// Twice the most that was seen to be needed: for `else if` on lavapipe, with naga not optimised.
const STACK_FOR_A_LEVEL: usize = 128 << 10;

/// Runs `compile` with enough stack for a source of this `depth`.
pub(super) fn with_stack<R: Send>(
    depth: usize,
    compile: impl FnOnce() -> Result<R> + Send,
) -> Result<R> {
    let bytes = BASE_STACK + depth * STACK_FOR_A_LEVEL;
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("wakeline-work".into()).stack_size(bytes);
        let refused =
            |error| workers::refused(&format!("a compiler's stack of {bytes} bytes"), error);
        let compiler = thread.spawn_scoped(scope, compile).map_err(refused)?;
        compiler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The text within one pair of brackets, which is a list of statements or arguments.
#[derive(Clone, Copy, Default)]
struct Level {
    /// In the current statement: the branches, and the operators that bind as loosely as `+` or less.
    terms: usize,
    /// In the current term: the other operators.
    factors: usize,
    /// The deepest brackets in the current term.
    inner: usize,
    deepest_term: usize,
    deepest_statement: usize,
}

impl Level {
    fn end_term(&mut self) {
        self.deepest_term = self.deepest_term.max(self.factors + self.inner);
        (self.factors, self.inner) = (0, 0);
    }

    fn end_statement(&mut self) -> usize {
        self.end_term();
        let deepest_statement = self.deepest_statement.max(self.terms + self.deepest_term);
        *self = Self { deepest_statement, ..Self::default() };
        deepest_statement
    }
}

/// How many levels deep `text` nests. The count may stop once it is past [`MOST`].
pub(super) fn depth(mut text: &[u8]) -> usize {
    let (mut level, mut outer) = (Level::default(), Vec::new());
    let (mut previous, mut in_directive): (&[u8], _) = (b"", false);
    while !text.is_empty() && outer.len() + level.terms + level.factors <= MOST {
        let token;
        (token, text) = text.split_at(token_length(text));
        match token {
            b"\n" if std::mem::take(&mut in_directive) && previous != b"\\" => {
                _ = level.end_statement()
            }
            [b'/', b'/' | b'*', ..] => continue,
            [space] if space.is_ascii_whitespace() => {
                in_directive |= *space == b'\n' && previous == b"\\";
                continue;
            }
            _ if matches!(previous, b";" | b"," | b"}") && token != b"else" => {
                _ = level.end_statement()
            }
            _ => {}
        }
        match token {
            b"#" => in_directive = true,
            b"(" | b"[" | b"{" => {
                // As in `x[0][0]`, and a row of casts.
                level.factors += usize::from(matches!(previous, b")" | b"]"));
                outer.push(std::mem::take(&mut level));
            }
            b")" | b"]" | b"}" => close(&mut level, &mut outer),
            b"*" | b"/" | b"%" | b"." | b"!" | b"~" | b"->" => level.factors += 1,
            b"if"
            | b"for"
            | b"while"
            | b"do"
            | [b'+' | b'-' | b'<' | b'>' | b'=' | b'&' | b'|' | b'^' | b'?' | b':' | b'!', ..] => {
                level.end_term();
                level.terms += 1;
            }
            _ => {}
        }
        previous = token;
    }
    while !outer.is_empty() {
        close(&mut level, &mut outer);
    }
    level.end_statement()
}

fn close(level: &mut Level, outer: &mut Vec<Level>) {
    if let Some(around) = outer.pop() {
        let inner = level.end_statement() + 1;
        *level = Level { inner: around.inner.max(inner), ..around };
    }
}

/// The length of the comment, word, number, operator or other byte that `text` begins with.
fn token_length(text: &[u8]) -> usize {
    let run =
        |part: fn(&u8) -> bool| text.iter().position(|byte| !part(byte)).unwrap_or(text.len());
    match text {
        [b'/', b'/', ..] => run(|byte| *byte != b'\n'),
        [b'/', b'*', rest @ ..] => {
            rest.windows(2).position(|end| end == b"*/").map_or(text.len(), |at| at + 4)
        }
        [b'0'..=b'9', ..] => run(|byte| byte.is_ascii_alphanumeric() || *byte == b'.'),
        [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => {
            run(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
        }
        [b'-', b'>', ..] | [b'<' | b'>' | b'=' | b'!', b'=', ..] => 2,
        [first @ (b'&' | b'|' | b'<' | b'>' | b':'), second, ..] if first == second => 2,
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repeated(part: &str, times: usize) -> usize {
        depth(format!("void f() {{ {} x; }}", part.repeat(times)).as_bytes())
    }

    #[test]
    fn each_way_to_nest_adds_its_levels() {
        for part in [
            "x[1] + ",
            "a * b * c.x - ",
            "a * ",
            "(",
            "{ ",
            "-",
            "!",
            "(int)",
            "p->",
            "a && ",
            "a << ",
            "a = ",
            "if (a == 1) { b = 2; c = 3; } else ",
            "if (a) f(b, c); /* } */ else\r\n",
            "while (a) ",
            "case 1: ",
        ] {
            assert_eq!(repeated(part, 200) - repeated(part, 100), 100, "{part}");
        }
        assert!(repeated("(", 10 * MOST) > MOST && repeated("a + ", MOST + 1) > MOST);
    }

    #[test]
    fn text_that_is_only_long_is_shallow() {
        for part in [
            "a = b + c; ",
            "-1.5f, ",
            "if (a) { b; } ",
            "// a + (\n",
            "/* (+ */",
            "#define A -1\n",
            "#define A \\\r\n + 1\r\n",
            "é",
            ")",
        ] {
            assert_eq!(repeated(part, 200), repeated(part, 100), "{part}");
        }
    }
}
