//! Finds and reads the headers that a source may include, and notes the directives that matter in each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use wakeline_hal::{Error, ErrorKind, Result};

use super::lines::{self, Flaw, Line, first_word};
use super::macros::Macro;
use super::{MAX_BYTES, too_large};

/// The source or a header.
#[derive(Default)]
pub(super) struct File {
    /// What the user knows it as.
    pub name: String,
    /// What a compiler that is given the headers apart knows it as: a plain relative path.
    pub alias: String,
    /// It says with `#line` what it is, and has a guard in place of any `#pragma once`.
    pub text: String,
    pub directives: Vec<Directive>,
}

pub(super) struct Directive {
    pub span: Range<usize>,
    pub kind: Kind,
    /// The line to put in its place.
    pub rewritten: Option<String>,
    /// The number of the next line and its file's quoted name, as `#line` takes them.
    pub next: (usize, Rc<str>),
}

pub(super) enum Kind {
    /// Of the file with this index.
    Include(usize),
    /// Any kind of `#if`.
    If(Option<Guard>),
    /// `#else`, or any kind of `#elif`.
    Else,
    Endif,
    /// `#define` or `#undef`, with the macro.
    Define(String),
    Undefine(String),
}

/// An `#ifndef` with no `#else`, within which its macro is defined.
pub(super) struct Guard {
    pub name: String,
    /// The indices of that `#define` and of the `#endif`, among the file's directives.
    pub define: usize,
    pub end: usize,
}

impl File {
    /// Appends `directive`, or `line` in its place, so that the lines after it keep their numbers.
    pub fn write(&self, directive: &Directive, line: Option<&str>, out: &mut String) {
        let written = &self.text[directive.span.clone()];
        match line.or(directive.rewritten.as_deref()) {
            Some(line) => out.extend([line].into_iter().chain(written.matches('\n'))),
            None => out.push_str(written),
        }
    }

    /// Its text for a compiler that has each of `files` under its alias.
    pub fn apart(&self, files: &[File]) -> String {
        let (mut out, mut done) = (String::new(), 0);
        for directive in &self.directives {
            out += &self.text[done..directive.span.start];
            let line = match directive.kind {
                Kind::Include(file) => Some(format!("#include <{}>", files[file].alias)),
                _ => None,
            };
            self.write(directive, line.as_deref(), &mut out);
            done = directive.span.end;
        }
        out + &self.text[done..]
    }
}

/// A header's name with forward slashes, and with no `.` or `..` that can be left out.
pub(crate) fn tidy(name: &str) -> String {
    let mut parts = Vec::new();
    for (index, part) in name.trim().split(['/', '\\']).enumerate() {
        match part {
            "" if index > 0 => {}
            "." => {}
            ".." if parts.last().is_some_and(|last| !["..", ""].contains(last)) => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// `text` as a string literal of C.
pub(super) fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | '?' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

/// Where a file's text is.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Place {
    /// Among the source's headers, by name.
    Given(String),
    Disk(PathBuf),
}

pub(super) struct Files<'a> {
    /// The source, and then the headers.
    pub all: Vec<File>,
    headers: &'a BTreeMap<String, Arc<Vec<u8>>>,
    folders: &'a [PathBuf],
    macros: &'a [Macro],
    /// The place of each of `all`.
    places: Vec<Place>,
    /// The index of each header, which has the same one by whatever path it is reached.
    indices: HashMap<Place, usize>,
    /// In lower case, as hiprtc makes a file of each, and some file systems ignore case.
    aliases: HashSet<String>,
    /// The bytes that have been read.
    bytes: usize,
}

impl<'a> Files<'a> {
    pub fn new(
        headers: &'a BTreeMap<String, Arc<Vec<u8>>>,
        folders: &'a [PathBuf],
        macros: &'a [Macro],
    ) -> Self {
        let (all, places, indices, aliases) = Default::default();
        Self { all, headers, folders, macros, places, indices, aliases, bytes: 0 }
    }

    /// Reads the source called `name` with `prelude` before it, and each header that it may include. With
    /// `every`, it reads all the headers that were given, in case the compiler finds a way to one.
    pub fn read(&mut self, prelude: &str, name: &str, source: &[u8], every: bool) -> Result<()> {
        self.count(prelude.len() + source.len())?;
        self.all.push(File { name: name.into(), ..File::default() });
        self.places.push(Place::Given(String::new()));
        for name in self.headers.keys().filter(|_| every) {
            self.index(Place::Given(name.clone()), name);
        }
        let text = format!("{prelude}#line 1 {}\n{}\n\n", quoted(name), lines::clean(source));
        // The compiler has the best words for a flaw, unless it would first stop at a header left unpasted.
        let must_paste = !(every || self.headers.is_empty() && self.folders.is_empty());
        self.all[0].directives = match self.directives(0, &text) {
            Err(flaw) if must_paste => {
                return Err(Error::new(ErrorKind::Build, format_args!("{name} {flaw}")));
            }
            found => found.unwrap_or_default(),
        };
        self.all[0].text = text;
        let mut index = 1;
        while index < self.all.len() {
            let name = self.all[index].name.clone();
            let read = self.text(index)?.and_then(|text| Ok(self.header(index, &text)?));
            let unusable =
                |why| (format!("#error {}\n", quoted(&format!("{name} {why}"))), Vec::new());
            let file = &mut self.all[index];
            (file.text, file.directives) = read.unwrap_or_else(unusable);
            index += 1;
        }
        Ok(())
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// A header's clean text, or the reason why there is none. That fails a build only if it is included.
    fn text(&mut self, index: usize) -> Result<Result<String, String>> {
        Ok(match self.places[index].clone() {
            Place::Given(name) => {
                self.count(self.headers[&name].len())?;
                Ok(lines::clean(&self.headers[&name]))
            }
            Place::Disk(path) => {
                self.count(
                    path.metadata().map_or(0, |it| it.len().try_into().unwrap_or(usize::MAX)),
                )?;
                let text = std::fs::read(path).map(|bytes| lines::clean(&bytes));
                text.map_err(|why| format!("cannot be read: {why}"))
            }
        })
    }

    /// The text and directives of a header. One with a flaw would spoil whatever is pasted after it.
    fn header(&mut self, index: usize, text: &str) -> Result<(String, Vec<Directive>), Flaw> {
        if text.contains('\0') {
            return Err(lines::NUL);
        }
        let mut text = format!("#line 1 {}\n{text}\n\n", quoted(&self.all[index].name));
        let is_once = |line: &Line| line.words.split_whitespace().eq(["pragma", "once"]);
        let pragmas = Vec::from_iter(lines::directives(&text)?.into_iter().filter(is_once));
        for Line { span, .. } in pragmas.iter().rev() {
            let ends = String::from_iter(text[span.clone()].matches('\n'));
            text.replace_range(span.clone(), &format!("#define WAKELINE_ONCE_{index}{ends}"));
        }
        if !pragmas.is_empty() {
            text = format!("#ifndef WAKELINE_ONCE_{index}\n{text}#endif\n");
        }
        self.directives(index, &text).map(|directives| (text, directives))
    }

    fn directives(&mut self, file: usize, text: &str) -> Result<Vec<Directive>, Flaw> {
        let lines = lines::directives(text)?;
        let (mut directives, mut next, mut counted) = (Vec::new(), (1, Rc::from("")), 0);
        // For each open `#if`: its index, the macro that it may guard, and where that is defined.
        let mut open: Vec<(usize, Option<&str>, Option<usize>)> = Vec::new();
        // The macros whose value is known here, for `#include NAME`.
        let mut values: HashMap<_, _> = self.macros.iter().map(|it| (&*it.0, &*it.1)).collect();
        for Line { span, words } in &lines {
            next.0 += text[counted..=span.end].matches('\n').count();
            counted = span.end + 1;
            let (word, rest) = first_word(words);
            let (name, value) = first_word(rest);
            let kind = match word {
                "include" => match self.find(file, values.get(rest).unwrap_or(&rest)) {
                    Some((place, name)) => Kind::Include(self.index(place, &name)),
                    None => continue,
                },
                "if" | "ifdef" | "ifndef" => {
                    open.push((directives.len(), required_absent(word, rest), None));
                    Kind::If(None)
                }
                "else" | "elif" | "elifdef" | "elifndef" => {
                    open.last_mut().ok_or("has an #else or #elif with no #if")?.1 = None;
                    Kind::Else
                }
                "endif" => {
                    let innermost = open.pop().ok_or("has an #endif with no #if")?;
                    if let (start, Some(name), Some(define)) = innermost {
                        let guard = Guard { name: name.into(), define, end: directives.len() };
                        let Directive { kind, .. } = &mut directives[start];
                        *kind = Kind::If(Some(guard));
                    }
                    Kind::Endif
                }
                "define" => {
                    // Any other value is a default, as in `#ifndef M_PI`, which the compiler may have set.
                    let is_mark = matches!(value, "" | "1");
                    for guard in open.iter_mut().filter(|it| is_mark && it.1 == Some(name)) {
                        guard.2.get_or_insert(directives.len());
                    }
                    if open.iter().all(|(_, _, define)| define.is_some()) {
                        values.insert(name, value);
                    }
                    Kind::Define(name.into())
                }
                "undef" => {
                    values.remove(name);
                    Kind::Undefine(name.into())
                }
                _ => {
                    // `#line 7 "name"`, which a preprocessor's own output has as `# 7 "name"`.
                    let (number, name) = if word == "line" { (name, value) } else { (word, rest) };
                    if let Ok(number) = number.parse::<u32>() {
                        let name = name.rfind('"').map(|end| name[..=end].into());
                        next = (number as usize, name.unwrap_or(next.1));
                    }
                    continue;
                }
            };
            let rewritten =
                matches!(word, "if" | "elif").then(|| self.answered(file, words)).flatten();
            directives.push(Directive { span: span.clone(), kind, rewritten, next: next.clone() });
        }
        if open.is_empty() { Ok(directives) } else { Err("has an #if with no #endif") }
    }

    /// A condition with 1 for each `__has_include` of a header that is found, if it has any.
    fn answered(&self, file: usize, words: &str) -> Option<String> {
        const ASKS: &str = "__has_include";
        let (mut line, mut rest) = (String::from("#"), words);
        while let Some((before, after)) = rest.split_once(ASKS) {
            let call = after.trim_start().strip_prefix('(').and_then(|call| call.split_once(')'));
            let found = call.filter(|(name, _)| self.find(file, name.trim()).is_some());
            line.extend([before, if found.is_some() { " 1 " } else { ASKS }]);
            rest = found.map_or(after, |(_, after)| after);
        }
        (rest.len() < words.len()).then(|| line + rest)
    }

    /// Looks for `"name"` or `<name>` from the file at index `from`. Also gives the name by which any file
    /// would find the same header, or an empty one.
    fn find(&self, from: usize, written: &str) -> Option<(Place, String)> {
        let is_quoted = written.starts_with('"');
        let name = if is_quoted {
            written[1..].split_once('"')
        } else {
            written.strip_prefix('<')?.split_once('>')
        };
        let name = name?.0.replace('\\', "/");
        let given = |name: &str| {
            Some(tidy(name)).filter(|name| self.headers.contains_key(name)).map(Place::Given)
        };
        // Only a regular file, as reading a pipe or a device may never end.
        let on_disk =
            |folder: &Path| Some(folder.join(&name)).filter(|it| it.is_file()).map(Place::Disk);
        let beside = || match &self.places[from] {
            Place::Given(own) => given(&format!("{}/{name}", own.rsplit_once('/')?.0)),
            Place::Disk(own) => on_disk(own.parent()?),
        };
        let anywhere = || given(&name).or_else(|| self.folders.iter().find_map(|it| on_disk(it)));
        let beside = is_quoted.then(beside).flatten().map(|place| (place, String::new()));
        beside.or_else(|| Some((anywhere()?, name.clone())))
    }

    /// The index of the header at `place`, which is read in its turn if it is new.
    fn index(&mut self, place: Place, wanted_alias: &str) -> usize {
        let (key, name) = match &place {
            Place::Given(name) => (place.clone(), name.clone()),
            Place::Disk(path) => {
                let real = path.canonicalize().unwrap_or_else(|_| path.clone());
                (Place::Disk(real), path.display().to_string())
            }
        };
        let index = *self.indices.entry(key).or_insert(self.all.len());
        if index == self.all.len() {
            // Under its usual name the compiler finds it too, from a macro or from one of its own headers.
            let is_plain = |part: &str| {
                part.contains(lines::is_word)
                    && part.chars().all(|c| lines::is_word(c) || ".-+ ".contains(c))
            };
            let is_free = wanted_alias.split('/').all(is_plain)
                && self.aliases.insert(wanted_alias.to_lowercase());
            let alias =
                if is_free { wanted_alias.into() } else { format!("wakeline-header-{index}") };
            self.all.push(File { name, alias, ..File::default() });
            self.places.push(place);
        }
        index
    }
}

/// The macro of `#ifndef NAME` or `#if !defined(NAME)`.
fn required_absent<'a>(word: &str, rest: &'a str) -> Option<&'a str> {
    let name = match word {
        "ifndef" => rest,
        "if" => match first_word(rest.strip_prefix('!')?) {
            ("defined", name) => name.trim_matches(['(', ')', ' ']),
            _ => return None,
        },
        _ => return None,
    };
    name.chars().all(lines::is_word).then_some(name)
}
