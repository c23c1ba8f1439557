//! Makes one text of a source and its headers.
//!
//! A header goes in wherever it is included, with its guard, which the compiler evaluates as usual. That
//! alone would never end for headers that include each other, and would double the text at each layer of
//! a library. So a guarded block is left out where its macro is certain to be defined.

use std::collections::HashMap;

use wakeline_hal::{Error, Result};

use super::files::{Directive, File, Guard, Kind, quoted};
use super::{MAX_BYTES, too_large};

/// The longest chain of includes, which is clang's.
const DEEPEST: usize = 200;
/// How many times a header may be in one chain. Some include themselves, once for each type.
const MOST_OPEN: usize = 4;
/// The most times that headers are pasted, in all.
const MOST_PASTED: usize = 100_000;

/// The text to compile.
pub(super) fn exactly(files: &[File]) -> Result<String> {
    let mut paste = Paste::new(files, true);
    paste.file(0).map(|()| paste.out)
}

/// A text that is only measured. It has every file, and a guarded block only where that is first met.
pub(super) fn roughly(files: &[File]) -> Result<String> {
    let mut paste = Paste::new(files, false);
    for file in 0..files.len() {
        if !paste.seen[file] {
            paste.file(file)?;
        }
    }
    Ok(paste.out)
}

/// A directive, by the index of its file and its own.
type Site = (usize, usize);

struct Paste<'a> {
    files: &'a [File],
    is_exact: bool,
    out: String,
    /// The files that are being pasted, outermost first.
    chain: Vec<usize>,
    /// Whether each file has been pasted before.
    seen: Vec<bool>,
    pasted: usize,
    /// The open branches that the compiler may skip, each numbered by where it starts in `out`. The first
    /// is the whole text.
    branches: Vec<usize>,
    /// The one directive that defines each macro, and the branch that it was last in. `None` for a macro
    /// that has been undefined or has several definitions, of which nothing is certain.
    macros: HashMap<&'a str, Option<(Site, usize)>>,
}

impl<'a> Paste<'a> {
    fn new(files: &'a [File], is_exact: bool) -> Self {
        let (out, chain, macros) = Default::default();
        let seen = vec![false; files.len()];
        Self { files, is_exact, out, chain, seen, pasted: 0, branches: vec![0], macros }
    }

    fn is_defined(&self, name: &str) -> bool {
        let is_open = |branch| !self.is_exact || self.branches.binary_search(branch).is_ok();
        matches!(self.macros.get(name), Some(Some((_, branch))) if is_open(branch))
    }

    fn define(&mut self, name: &'a str, site: Site) {
        if !self.has_only(name, site) {
            self.macros.insert(name, None);
        } else if !self.is_defined(name) {
            self.macros.insert(name, Some((site, self.branches[self.branches.len() - 1])));
        }
    }

    /// Whether nothing but `site` has defined or undefined the macro so far.
    fn has_only(&self, name: &str, site: Site) -> bool {
        self.macros.get(name).is_none_or(|known| known.is_some_and(|(only, _)| only == site))
    }

    /// Ends the current line, and tells the compiler that the one after `directive` is next.
    fn resume(&mut self, directive: &Directive) {
        let (number, name) = &directive.next;
        self.out += &format!("\n#line {number} {name}");
    }

    fn file(&mut self, index: usize) -> Result<()> {
        let file = &self.files[index];
        self.pasted += 1;
        if self.out.len() + file.text.len() > MAX_BYTES {
            return Err(too_large());
        } else if self.pasted > MOST_PASTED {
            return Err(Error::invalid(format_args!(
                "it may include headers over {MOST_PASTED} times, which is the limit; see whether {} or \
                 those that include it lack a guard",
                file.name
            )));
        }
        let (is_again, is_within_itself) =
            (std::mem::replace(&mut self.seen[index], true), self.chain.contains(&index));
        self.chain.push(index);
        // For each open `#if`, whether it is among `branches`.
        let (mut open, mut has_moved, mut done) = (Vec::new(), false, 0);
        let mut directives = file.directives.iter().enumerate();
        while let Some((at, directive)) = directives.next() {
            self.out += &file.text[done..directive.span.start];
            done = directive.span.end;
            match &directive.kind {
                Kind::If(Some(Guard { name, end, .. })) if self.is_defined(name) => {
                    // A pragma or one of the compiler's own headers could prove that wrong, but not quietly.
                    let why = quoted(&format!("the guard {name} of {} was undefined", file.name));
                    self.out += &format!("#ifndef {name}\n#error {why}\n#endif");
                    let (_, last) = directives.nth(end - at - 1).expect("a guard ends in its file");
                    self.resume(last);
                    (done, has_moved) = (last.span.end, true);
                    continue;
                }
                // This keeps the text small. The first time, these were followed.
                Kind::Include(_) if !self.is_exact && is_again && !open.is_empty() => {}
                Kind::Include(header) => {
                    let times = self.chain.iter().filter(|open| *open == header).count();
                    if times < if self.is_exact { MOST_OPEN } else { 1 }
                        && self.chain.len() <= DEEPEST
                    {
                        self.file(*header)?;
                        self.resume(directive);
                        has_moved = true;
                    } else {
                        let why = match times {
                            0 => format!("is more than {DEEPEST} includes deep"),
                            _ => format!("includes itself more than {MOST_OPEN} deep"),
                        };
                        let why = quoted(&format!("{} {why}", self.files[*header].name));
                        file.write(directive, Some(&format!("#error {why}")), &mut self.out);
                    }
                    continue;
                }
                Kind::If(guard) => {
                    // The compiler skips a guarded block only if it has been through all of it before. So
                    // what the block defines is defined after it either way.
                    let is_certain = |it: &Guard| self.has_only(&it.name, (index, it.define));
                    let is_branch = is_within_itself || !guard.as_ref().is_some_and(is_certain);
                    self.branches.extend(is_branch.then_some(self.out.len()));
                    open.push(is_branch);
                }
                Kind::Else => *self.branches.last_mut().expect("it has an #if") = self.out.len(),
                Kind::Endif => _ = open.pop().filter(|it| *it).and_then(|_| self.branches.pop()),
                Kind::Define(name) => self.define(name, (index, at)),
                Kind::Undefine(name) => _ = self.macros.insert(name, None),
            }
            file.write(directive, None, &mut self.out);
            // The compiler counts the pasted lines of a branch that it skips, but does not read their `#line`.
            if has_moved && matches!(directive.kind, Kind::Else | Kind::Endif) {
                self.resume(directive);
            }
        }
        self.out += &file.text[done..];
        self.chain.pop();
        Ok(())
    }
}
