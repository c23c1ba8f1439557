//! Kernels, from source to running. Only their names and parameters survive the way, with the program's
//! variables: what runs is a native twin.

pub mod compile;
mod declarations;
pub mod image;
mod preprocess;
pub mod twins;

use regex_lite::Regex;

/// A kernel in a module.
pub struct Entry {
    pub name: String,
    /// The size of each parameter.
    pub sizes: Vec<usize>,
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Keeps the lines where they are.
fn without_comments(text: &str) -> String {
    let lines = |found: &regex_lite::Captures| "\n".repeat(found[0].matches('\n').count()) + " ";
    regex(r"//[^\n]*|(?s:/\*.*?\*/)").replace_all(text, lines).into_owned()
}
