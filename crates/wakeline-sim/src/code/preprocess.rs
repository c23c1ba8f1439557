//! As much of a C preprocessor as finding kernels takes: includes, conditions on whole numbers, macros
//! with no parameters, `#line` and `#error`.

use std::collections::HashMap;
use std::path::Path;

use super::without_comments;

/// The one name that is taken to be undeclared.
pub const UNDECLARED: &str = "no_such_name";

/// An error's file, line and message.
pub type Complaint = (String, usize, String);

#[derive(Default)]
pub struct Preprocessor<'a> {
    pub headers: &'a [(String, String)],
    pub folders: Vec<&'a str>,
    pub macros: HashMap<String, String>,
    pub out: String,
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()))
}

impl Preprocessor<'_> {
    pub fn file(&mut self, name: &str, text: &str) -> Result<(), Complaint> {
        // For each open `#if`: whether its current branch is taken, and whether any has been.
        let (mut open, mut name, mut next) = (Vec::<(bool, bool)>::new(), name.to_owned(), 1);
        let text = without_comments(text);
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let (mut line, number) = (line.to_owned(), next);
            while line.ends_with('\\') {
                line.pop();
                line += lines.next().unwrap_or_default();
                next += 1;
            }
            next += 1;
            let complain = |message: String| Err((name.clone(), number, message));
            let is_live = open.iter().all(|(is_taken, _)| *is_taken);
            match line.trim_start().strip_prefix('#').map(first_word) {
                Some((word @ ("if" | "ifdef" | "ifndef"), rest)) => {
                    let is_defined = self.macros.contains_key(rest.trim());
                    let holds = if word == "if" {
                        self.value(rest) != 0
                    } else {
                        is_defined == (word == "ifdef")
                    };
                    open.push((holds, holds));
                }
                Some((word @ ("else" | "elif"), rest)) => {
                    let was_taken = open.pop().is_some_and(|(_, was_taken)| was_taken);
                    let holds = !was_taken && (word == "else" || self.value(rest) != 0);
                    open.push((holds, holds || was_taken));
                }
                Some(("endif", _)) => _ = open.pop(),
                _ if !is_live => {}
                Some(("define", rest)) if !first_word(rest).1.starts_with('(') => {
                    self.macros.insert(first_word(rest).0.into(), first_word(rest).1.trim().into());
                }
                Some(("undef", rest)) => _ = self.macros.remove(rest.trim()),
                Some(("error", rest)) => return complain(rest.trim().into()),
                Some(("line", rest)) => {
                    next = first_word(rest).0.parse().unwrap_or(next);
                    name = rest.split('"').nth(1).map_or(name, String::from);
                }
                Some(("include", rest)) => {
                    let written = if rest.contains(['"', '<']) {
                        rest.trim().into()
                    } else {
                        self.expand(rest.trim(), 0)
                    };
                    let header = written.trim_matches(['"', '<', '>']);
                    match self.headers.iter().find(|(name, _)| name == header) {
                        Some((name, text)) => self.file(name, text)?,
                        // These are taken to be the toolkit's.
                        None if ["<", "\"cuda", "\"hip"]
                            .iter()
                            .any(|it| written.starts_with(it)) => {}
                        None if self
                            .folders
                            .iter()
                            .any(|it| Path::new(it).join(header).is_file()) => {}
                        None => return complain(format!("cannot open source file {written}")),
                    }
                }
                Some(_) => {}
                // As NVRTC does, which knows of no byte-order mark.
                None if line.contains('\u{feff}') => return complain("unrecognized token".into()),
                None => match self.expand(&line, 0) {
                    line if line.contains(UNDECLARED) => {
                        return complain(format!("identifier \"{UNDECLARED}\" is undefined"));
                    }
                    line => self.out += &(line + "\n"),
                },
            }
        }
        Ok(())
    }

    fn expand(&self, text: &str, depth: usize) -> String {
        let piece = |piece: &str| {
            let (word, end) = piece.split_at(piece.trim_end_matches(|c| !is_word(c)).len());
            let value = self.macros.get(word).filter(|_| depth < 8);
            value.map_or(word.into(), |value| self.expand(value, depth + 1)) + end
        };
        text.split_inclusive(|c| !is_word(c)).map(piece).collect()
    }

    /// The value of a condition. What it cannot work out is 0.
    fn value(&self, text: &str) -> i128 {
        let text = text.trim();
        let is_outside =
            |at: usize| text[..at].matches('(').count() == text[..at].matches(')').count();
        for operator in ["||", "&&", "==", "!=", "<=", ">=", "<", ">", "+", "*"] {
            let Some((at, _)) = text.match_indices(operator).find(|(at, _)| is_outside(*at)) else {
                continue;
            };
            let (left, right) = (self.value(&text[..at]), self.value(&text[at + operator.len()..]));
            return match operator {
                "||" => (left != 0 || right != 0).into(),
                "&&" => (left != 0 && right != 0).into(),
                "+" => left + right,
                "*" => left * right,
                "!=" => (left != right).into(),
                _ => {
                    operator.contains(['<', '=', '>'][(left.cmp(&right) as i8 + 1) as usize]).into()
                }
            };
        }
        match first_word(text) {
            ("defined", name) => {
                self.macros.contains_key(name.trim_matches(['(', ')', ' '])).into()
            }
            ("", _) if text.starts_with('!') => (self.value(&text[1..]) == 0).into(),
            ("", _) if text.starts_with('(') && text.ends_with(')') => {
                self.value(&text[1..text.len() - 1])
            }
            (name, "") if self.macros.get(name).is_some_and(|value| value != name) => {
                self.value(&self.macros[name])
            }
            _ => text.trim_end_matches(['u', 'U']).parse().unwrap_or(0),
        }
    }
}
