//! Finds the directives in C or C++ text, as a preprocessor does before it evaluates any.

use std::ops::Range;

/// What is wrong with a text, as the rest of a sentence about it.
pub(super) type Flaw = &'static str;

const OPEN_COMMENT: Flaw = "has a comment or a raw string that is not closed";
const OPEN_QUOTE: Flaw = "has a quote that is not closed";
pub(super) const NUL: Flaw = "has a NUL, and so is not UTF-8 text";

/// A directive, which backslashes and comments may stretch over several lines.
pub(super) struct Line {
    /// From its `#` to before the end of its last line.
    pub span: Range<usize>,
    /// What follows the `#`, without comments or line ends.
    pub words: String,
}

pub(super) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$')
}

/// The word that `text` begins with, which may be empty, and the rest. Spaces around either are left out.
pub(super) fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()));
    (word, rest.trim_start())
}

/// `bytes` with no byte-order mark, and with `\n` for each line's end.
pub(super) fn clean(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

#[derive(PartialEq)]
enum Token {
    LineEnd,
    /// A backslash and a line's end, which stand for nothing.
    Splice,
    /// A space or a comment.
    Blank,
    /// A literal that runs to the end of its line. Compilers allow that in text that they skip.
    OpenQuote,
    Other,
}

/// The token that `text` begins with, and its length.
fn token(text: &str) -> Result<(Token, usize), Flaw> {
    let bytes = text.as_bytes();
    let through = |from: usize, end: &str| {
        text[from..].find(end).map(|at| from + at + end.len()).ok_or(OPEN_COMMENT)
    };
    Ok(match *bytes {
        [b'\n', ..] => (Token::LineEnd, 1),
        [b'\\', b'\n', ..] => (Token::Splice, 2),
        [b' ' | b'\t' | b'\x0b' | b'\x0c', ..] => (Token::Blank, 1),
        [b'/', b'*', ..] => (Token::Blank, through(2, "*/")?),
        [b'/', b'/', ..] => {
            let end = text.match_indices('\n').find(|(at, _)| bytes[at - 1] != b'\\');
            (Token::Blank, end.map_or(text.len(), |(at, _)| at))
        }
        [quote @ (b'"' | b'\''), ..] => {
            let mut end = 1;
            while let Some(byte) = bytes.get(end).filter(|byte| ![quote, b'\n'].contains(byte)) {
                end += 1 + usize::from(*byte == b'\\');
            }
            match bytes.get(end) == Some(&quote) {
                true => (Token::Other, end + 1),
                false => (Token::OpenQuote, end.min(text.len())),
            }
        }
        _ => {
            // C++ may group the digits of a number, as in 1'000.
            let is_part = |c| is_word(c) || c == '\'' && bytes[0].is_ascii_digit();
            let (word, rest) = text.split_at(text.find(|c| !is_part(c)).unwrap_or(text.len()));
            if matches!(word, "R" | "LR" | "uR" | "UR" | "u8R") && rest.starts_with('"') {
                let start = through(word.len(), "(")?;
                (Token::Other, through(start, &format!("){}\"", &text[word.len() + 1..start - 1]))?)
            } else {
                (Token::Other, word.len().max(text.chars().next().map_or(0, char::len_utf8)))
            }
        }
    })
}

/// The directives of a [clean] text that ends with a line's end.
pub(super) fn directives(text: &str) -> Result<Vec<Line>, Flaw> {
    let (mut lines, mut current, mut is_start, mut at) = (Vec::new(), None, true, 0);
    while at < text.len() {
        let (token, length) = token(&text[at..])?;
        let piece = &text[at..at + length];
        match (token, &mut current) {
            (Token::LineEnd, _) => {
                lines.extend(current.take().map(|(start, words)| Line { span: start..at, words }));
                is_start = true;
            }
            (Token::Splice, _) | (Token::Blank, None) => {}
            (Token::Blank, Some((_, words))) => String::push(words, ' '),
            (_, Some((_, words))) => words.push_str(&piece.replace("\\\n", "")),
            (_, None) => {
                current = (is_start && piece == "#").then(|| (at, String::new()));
                is_start = false;
            }
        }
        at += length;
    }
    Ok(lines)
}

/// `text` as the value of a macro: on one line, and with nothing open that would take in the next.
pub(super) fn one_line(text: &str) -> Result<String, Flaw> {
    let (text, mut line) = (clean(text.as_bytes()), String::new());
    let mut rest = &*text;
    while !rest.is_empty() {
        let (token, length) = token(rest)?;
        match token {
            Token::Splice => {}
            Token::LineEnd | Token::Blank => line.push(' '),
            Token::OpenQuote => return Err(OPEN_QUOTE),
            Token::Other => line.push_str(&rest[..length].replace("\\\n", "")),
        }
        rest = &rest[length..];
    }
    match line.trim() {
        line if line.contains('\0') => Err(NUL),
        line if line.contains('\n') => Err("has a line's end within a string"),
        line if line.ends_with('\\') => Err("ends with a backslash"),
        // Taking a splice out may have joined a `/` to a `*`.
        line if line != text => one_line(line),
        line => Ok(line.into()),
    }
}
