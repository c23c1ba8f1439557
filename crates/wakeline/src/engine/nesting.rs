//! Measures how deeply a kernel's text nests, and gives its compiler a stack to match.
//!
//! Compilers recurse over a syntax tree, and overflowing a stack aborts the process. A long sum or
//! `else if` chain is as deep a tree as so many brackets. The measure knows no grammar, only what C,
//! C++ and WGSL have in common, and errs on the deep side.

use std::thread;

use wakeline_hal::Result;
use wakeline_hal::support::threads;

/// The most levels in a source.
pub(super) const MOST: usize = 16_384;
/// The stack that every compiler gets, for nesting that the measure cannot see, such as macros. Only the
/// pages that are used take memory.
const BASE_STACK: usize = 64 << 20;
/// The extra stack for each level. It is twice the worst known need, that of `else if` on lavapipe with
/// naga not optimised.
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
            |error| threads::refused(&format!("a compiler's stack of {bytes} bytes"), error);
        let compiler = thread.spawn_scoped(scope, compile).map_err(refused)?;
        compiler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The counts for the text within one pair of brackets. A field's comment begins with what it is counted
/// over: the current statement, expression, sum or term.
#[derive(Clone, Copy, Default)]
struct Level {
    /// Statement: its `if`s, loops and labels.
    branches: usize,
    /// Expression: its `?`s.
    choices: usize,
    /// Sum, which ends at a `?` or `:`: the operators that bind as loosely as `+` or less.
    terms: usize,
    /// Sum: the `<`s that may have opened a template, whose commas end nothing.
    angles: usize,
    /// Sum: its deepest term.
    deepest_term: usize,
    /// Term: the other operators.
    factors: usize,
    /// Term: its deepest brackets.
    inner: usize,
    deepest: usize,
}

impl Level {
    fn end_term(&mut self) {
        self.deepest_term = self.deepest_term.max(self.factors + self.inner);
        (self.factors, self.inner) = (0, 0);
    }

    fn end_sum(&mut self) {
        self.end_term();
        let Self { branches, choices, terms, deepest_term, deepest, .. } = *self;
        let deepest = deepest.max(branches + choices + terms + deepest_term);
        *self = Self { branches, choices, deepest, ..Self::default() };
    }

    fn end_expression(&mut self) {
        self.end_sum();
        self.choices = 0;
    }

    fn end_statement(&mut self) -> usize {
        self.end_expression();
        self.branches = 0;
        self.deepest
    }

    /// Takes in a token that is no bracket.
    fn count(&mut self, token: &[u8]) {
        match token {
            b"if" | b"for" | b"while" | b"do" | b"case" => self.branches += 1,
            b"else" | b";" => self.end_expression(),
            b"," if self.angles == 0 => self.end_expression(),
            b":" => self.end_sum(),
            b"?" => {
                self.choices += 1;
                self.end_sum();
            }
            b"*" | b"/" | b"%" | b"." | b"!" | b"~" | b"->" => self.factors += 1,
            [b'+' | b'-' | b'<' | b'>' | b'=' | b'&' | b'|' | b'^' | b'!', ..] => {
                self.end_term();
                self.terms += 1;
                self.angles = match token {
                    b"<" => self.angles + 1,
                    b">" | b">>" => self.angles.saturating_sub(token.len()),
                    _ => self.angles,
                };
            }
            _ => {}
        }
    }
}

/// How many levels deep `text` nests. The count may stop once it is past [`MOST`].
pub(super) fn depth(text: &[u8]) -> usize {
    measure(text, true)
}

fn measure(mut text: &[u8], has_directives: bool) -> usize {
    let (mut level, mut outer, mut previous) = (Level::default(), Vec::new(), &b""[..]);
    while !text.is_empty() && outer.len() <= MOST {
        let token;
        (token, text) = text.split_at(token_length(text, has_directives));
        let begins_statement =
            token[0].is_ascii_alphabetic() || matches!(token[0], b'_' | b'{' | b'@');
        match token {
            [b'/', b'/' | b'*', ..] | [b'\0'..=b' '] => continue,
            [b'#', body @ ..] if has_directives => {
                level.deepest = level.deepest.max(measure(body, false));
                continue;
            }
            b"else" => {}
            // A `}` may also end a value, as in `(float2){a, b}.x`.
            _ if previous == b";" || previous == b"}" && begins_statement => {
                _ = level.end_statement()
            }
            _ => {}
        }
        match token {
            b"(" | b"[" | b"{" => {
                // A bracket right after another nests one deeper, as in `x[0][0]` or a row of casts.
                level.factors += usize::from(matches!(previous, b")" | b"]"));
                outer.push(std::mem::take(&mut level));
            }
            b")" | b"]" | b"}" => close(&mut level, &mut outer),
            _ => level.count(token),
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

/// The length of the comment, directive, literal, word, operator or other byte that `text` begins with.
fn token_length(text: &[u8], has_directives: bool) -> usize {
    // The token's length up to the first byte for which `ends` is true. `ends` also gets the text before
    // that byte.
    let until = |ends: &dyn Fn(&[u8], u8) -> bool| {
        (1..text.len()).find(|at| ends(&text[..*at], text[*at])).unwrap_or(text.len())
    };
    let ends_line =
        |before: &[u8], byte| byte == b'\n' && !matches!(before, [.., b'\\'] | [.., b'\\', b'\r']);
    match *text {
        [b'/', b'/', ..] => until(&|_, byte| byte == b'\n'),
        [b'/', b'*', ..] => until(&|before, _| before.len() >= 4 && before.ends_with(b"*/")),
        [b'#', ..] if has_directives => until(&ends_line),
        [quote @ (b'"' | b'\''), ..] => {
            let mut end = 1;
            while let Some(byte) = text.get(end).filter(|byte| ![quote, b'\n'].contains(byte)) {
                end += 1 + usize::from(*byte == b'\\');
            }
            text.len().min(end + 1)
        }
        [b'0'..=b'9', ..] => until(&|before, byte| match byte {
            b'+' | b'-' => {
                !matches!(before, [.., b'e' | b'E' | b'p' | b'P']) || before.starts_with(b"0x")
            }
            _ => !byte.is_ascii_alphanumeric() && !matches!(byte, b'.' | b'\''),
        }),
        [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => {
            until(&|_, byte| !byte.is_ascii_alphanumeric() && byte != b'_')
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
            "a ? b + 1 : ",
            "1e-3f + ",
            "0xe+",
            "(float2){a, b}.x + ",
            "if (k) a = 1, b = 2 + c + d; else ",
            "if (k) { f(\"/* \\\" //\", '\"'); }\n#line 7\nelse ",
        ] {
            assert_eq!(repeated(part, 200) - repeated(part, 100), 100, "{part}");
        }
        assert!(repeated("f<1, 2>(x) + ", 200) >= 200);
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
            "a ? b : c, ",
            "{ 1, 2 }, ",
            "\"((\" ",
            "é",
            ")",
        ] {
            assert_eq!(repeated(part, 200), repeated(part, 100), "{part}");
        }
    }
}
