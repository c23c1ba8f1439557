//! Reads the kernels and variables that preprocessed CUDA C declares plainly.

use std::collections::HashMap;

use super::regex;
use super::twins::Parameter;

pub struct Entry {
    pub name: String,
    pub parameters: Vec<Parameter>,
}

/// A variable's name, and its first contents.
pub type Variable = (String, Vec<u8>);

/// A kernel template's parameters, its name and its own parameters.
const TEMPLATE: &str = r"template\s*<([^<>]*)>\s*__global__\s+void\s+(\w+)\s*\(([^)]*)\)";

/// A type's size and alignment.
type Layout = (usize, usize);

/// The kernels that are no templates. `source` has no comments.
pub fn entries(source: &str) -> Result<Vec<Entry>, String> {
    let source = &*regex(TEMPLATE).replace_all(source, "");
    let types = Types::read(source);
    let bounds = r"(?:__launch_bounds__\s*\([^)]*\)\s*)?";
    let kernel = format!(
        r#"(extern\s*"C"\s*)?__global__\s+{bounds}void\s+{bounds}(\w+)\s*\(([^)]*)\)\s*\{{"#
    );
    let entry = |found: regex_lite::Captures| {
        let parameters = found[3].split(',').filter(|text| !["", "void"].contains(&text.trim()));
        let read = |text: &str| match types.layout(text) {
            Some(_) if text.contains('*') => Ok(Parameter::Pointer),
            Some((size, _)) => Ok(Parameter::Bytes(size)),
            None => {
                Err(format!("the simulated compiler does not know the type of {:?}", text.trim()))
            }
        };
        let (name, start) = (&found[2], found.get(0).map_or(0, |all| all.start()));
        let name = match found.get(1).is_some() || is_in_c_block(&source[..start]) {
            true => name.into(),
            // The parameters are left out of the mangled name.
            false => format!("_Z{}{name}v", name.len()),
        };
        Ok(Entry { name, parameters: parameters.map(read).collect::<Result<_, _>>()? })
    };
    regex(&kernel).captures_iter(source).map(entry).collect()
}

/// The kernel that a name such as `twice<float>` stands for.
pub fn instance(source: &str, name: &str) -> Result<Entry, String> {
    let undefined = || format!("error: identifier \"{name}\" is undefined\n");
    let Some((plain, arguments)) = name.trim_end_matches('>').split_once('<') else {
        let symbols = [name.to_owned(), format!("_Z{}{name}v", name.len())];
        return entries(source)?
            .into_iter()
            .find(|it| symbols.contains(&it.name))
            .ok_or_else(undefined);
    };
    let template = regex(TEMPLATE).captures_iter(source).find(|found| &found[2] == plain.trim());
    let template = template.ok_or_else(undefined)?;
    let mut parameters = template[3].to_owned();
    for (declared, argument) in template[1].split(',').zip(arguments.split(',')) {
        let name = declared.split('=').next().and_then(|it| it.split_whitespace().last());
        let name = regex(&format!(r"\b{}\b", name.unwrap_or_default()));
        parameters = name.replace_all(&parameters, argument).into();
    }
    // The symbol is not the vendors', but is as far from the name as theirs.
    let mangled = String::from_iter(arguments.bytes().map(|byte| format!("{byte:x}")));
    let symbol = format!("_Z{}{}I{mangled}Ev", template[2].len(), &template[2]);
    let declared = format!("{source} extern \"C\" __global__ void {symbol}({parameters}) {{");
    entries(&declared)?.pop().ok_or_else(undefined)
}

/// The `__device__` and `__constant__` variables, with any first values that are plain numbers.
pub fn variables(source: &str) -> Vec<Variable> {
    let types = Types::read(source);
    let declaration =
        regex(r"__(?:device|constant)__\s([\w\s]+)\s(\w+)\s*(?:\[\s*(\d+)\s*\])?\s*(?:=([^;]*))?;");
    let variable = |found: regex_lite::Captures| {
        let (size, _) = types.layout(&found[1])?;
        let count = found.get(3).map_or(Ok(1), |count| count.as_str().parse()).ok()?;
        let value = |text: &str| {
            let number: f64 =
                text.trim_matches(|c: char| !c.is_ascii_digit() && c != '-').parse().unwrap_or(0.0);
            let bits = match size {
                4 if found[1].contains("float") => (number as f32).to_bits().into(),
                8 if found[1].contains("double") => number.to_bits(),
                _ => number as i64 as u64,
            };
            bits.to_le_bytes().into_iter().take(size)
        };
        let mut bytes =
            Vec::from_iter(found.get(4).map_or("", |it| it.as_str()).split(',').flat_map(value));
        bytes.resize(size * count, 0);
        Some((found[2].into(), bytes))
    };
    declaration.captures_iter(source).filter_map(variable).collect()
}

/// Whether an `extern "C" {` is open at the end of `source`.
fn is_in_c_block(source: &str) -> bool {
    let mut open = Vec::new();
    for brace in regex(r#"extern\s*"C"\s*\{|[{}]"#).find_iter(source) {
        match brace.as_str() {
            "}" => _ = open.pop(),
            brace => open.push(brace != "{"),
        }
    }
    open.contains(&true)
}

/// The types that the source defines.
#[derive(Default)]
struct Types(HashMap<String, Layout>);

impl Types {
    fn read(source: &str) -> Self {
        let mut types = Self::default();
        let definition = regex(concat!(
            r"(?:typedef\s+)?struct\s*(\w*)\s*\{([^{}]*)\}\s*(\w*)\s*;",
            r"|typedef\s([^;{]*)\b(\w+)\s*;|using\s+(\w+)\s*=([^;]*);",
        ));
        for found in definition.captures_iter(source) {
            let part = |index| found.get(index).map(|part| part.as_str());
            let layout = match part(2) {
                Some(fields) => types.of_struct(fields),
                None => part(4).or(part(7)).and_then(|text| types.layout(text)),
            };
            let names = [1, 3, 5, 6].into_iter().filter_map(part);
            types.0.extend(names.filter_map(|name| Some((name.into(), layout?))));
        }
        types
    }

    fn of_struct(&self, fields: &str) -> Option<Layout> {
        let (mut end, mut widest) = (0usize, 1);
        for field in fields.split(';').filter(|field| !field.trim().is_empty()) {
            let (size, alignment) = self.layout(field)?;
            let length = |name: &str| match name.split_once('[') {
                Some((_, length)) => length.trim().strip_suffix(']')?.parse().ok(),
                None => Some(1),
            };
            let count = field.split(',').map(length).sum::<Option<usize>>()?;
            (end, widest) = (end.next_multiple_of(alignment) + size * count, widest.max(alignment));
        }
        Some((end.next_multiple_of(widest), widest))
    }

    fn layout(&self, declaration: &str) -> Option<Layout> {
        let words: Vec<_> = declaration.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        let has = |names: &[&str]| words.iter().any(|word| names.contains(word));
        let size = if declaration.contains('*') || has(&["long", "double", "size_t"]) {
            8
        } else if has(&["char", "bool"]) {
            1
        } else if has(&["short"]) {
            2
        } else if has(&["int", "unsigned", "float"]) {
            4
        } else {
            return words
                .iter()
                .filter(|word| !word.is_empty())
                .find_map(|word| self.0.get(*word).copied());
        };
        Some((size, size))
    }
}
