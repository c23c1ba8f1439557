//! Picks a device from text, and reads the environment's settings.

use wakeline_hal::{Found, NAMES};

use crate::{DeviceKind, Error, ErrorKind, GraphForm, Result, WaitPlan, backends};

/// Applies `read` to an environment variable that is set and not blank. Errors name the variable.
fn from_env<T>(name: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return Ok(None);
    }
    read(&value).map(Some).map_err(|error| error.then(format_args!("in {name}")))
}

/// The plan in `WAKELINE_WAIT`, or else `auto`.
pub(crate) fn default_plan() -> Result<WaitPlan> {
    from_env("WAKELINE_WAIT", |text| Ok(text.parse()?)).map(Option::unwrap_or_default)
}

/// The form in `WAKELINE_GRAPHS`, or else `auto`.
pub(super) fn default_graph_form() -> Result<GraphForm> {
    let read = |text: &str| match &*text.trim().to_ascii_lowercase() {
        "auto" => Ok(GraphForm::Auto),
        "native" => Ok(GraphForm::Native),
        "reference" => Ok(GraphForm::Reference),
        other => Err(Error::invalid(format_args!(
            "{:?} is no form of graphs: it is auto, native or reference",
            other.chars().take(80).collect::<String>()
        ))),
    };
    from_env("WAKELINE_GRAPHS", read).map(Option::unwrap_or_default)
}

#[derive(Debug, PartialEq, Eq)]
struct Selector {
    /// `None` for `auto`.
    backend: Option<&'static str>,
    index: Option<usize>,
}

const AUTO: Selector = Selector { backend: None, index: None };

impl Selector {
    fn parse(text: &str) -> Result<Self> {
        let (name, index) =
            text.split_once(':').map_or((text, None), |(name, index)| (name, Some(index)));
        let refuse = |why: &str| {
            let shown: String = text.trim().chars().take(80).collect();
            Error::new(ErrorKind::NoDevice, format_args!("no device {shown:?}: {why}"))
        };
        let is = |known: &str| name.trim().eq_ignore_ascii_case(known);
        let backend = NAMES.into_iter().find(|known| is(known));
        if backend.is_none() && !is("auto") {
            let names = NAMES.join(", ");
            return Err(refuse(&format!(
                "a selector is one of auto, {names}, with an optional :index"
            )));
        }
        let index = index.map(|index| index.trim().parse()).transpose();
        Ok(Self { backend, index: index.map_err(|_| refuse("the index must be a whole number"))? })
    }

    fn find(&self) -> Result<Found> {
        let candidates = match self.backend {
            Some(name) => wakeline_hal::find(name),
            None => Ok(ranked()),
        };
        let index = self.index.unwrap_or(0);
        let absent = match candidates.map(|all| all.into_iter().nth(index)) {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => None,
            Err(why) => Some(why),
        };
        let present = backends().into_iter().flat_map(|backend| backend.devices).flatten();
        let present = present.map(|info| info.to_string()).collect::<Vec<_>>().join(", ");
        let name = self.backend.unwrap_or("auto");
        let message = format!("no device \"{name}:{index}\": this machine has {present}");
        Err(match absent {
            Some(why) if why.kind() == ErrorKind::Forked => why,
            Some(why) => {
                why.then_as(ErrorKind::NoDevice, format_args!("{message}; {name} is absent"))
            }
            None => Error::new(ErrorKind::NoDevice, message),
        })
    }
}

/// The real GPUs, discrete ones first, and then the CPU device.
fn ranked() -> Vec<Found> {
    let mut all: Vec<_> = NAMES.into_iter().flat_map(wakeline_hal::find).flatten().collect();
    all.retain(|found| found.info.kind == DeviceKind::Gpu || found.info.backend == "cpu");
    all.sort_by_key(|found| found.info.integrated);
    all
}

pub(super) fn select(text: &str) -> Result<Found> {
    let selector = Selector::parse(text)?;
    if selector == AUTO
        && let Some(found) = from_env("WAKELINE_DEVICE", |text| Selector::parse(text)?.find())?
    {
        return Ok(found);
    }
    selector.find()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SPACE: &str = "[ \t\r\n\u{a0}]{0,2}";

    fn canonical(selector: &Selector) -> String {
        let index = selector.index.map(|index| format!(":{index}")).unwrap_or_default();
        format!("{}{index}", selector.backend.unwrap_or("auto"))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_selector_is_read_however_it_is_typed(
            backend in prop::option::of(prop::sample::select(&NAMES[..])),
            index in prop::option::of(prop_oneof![0..4usize, any::<usize>()]),
            upper in any::<u8>(),
            [a, b, c, d] in [SPACE; 4],
        ) {
            let selector = Selector { backend, index };
            let letters = canonical(&selector).into_bytes().into_iter().zip((0..8).cycle());
            let cased = |(letter, at): (u8, u8)| match upper >> at & 1 {
                0 => char::from(letter),
                _ => letter.to_ascii_uppercase().into(),
            };
            let typed = letters.map(cased).collect::<String>().replace(':', &format!("{b}:{c}"));
            prop_assert_eq!(Selector::parse(&format!("{a}{typed}{d}")).ok(), Some(selector));
        }

        #[test]
        fn any_text_is_a_selector_or_a_short_error(
            text in prop_oneof![
                prop::collection::vec(any::<char>(), 0..200).prop_map(String::from_iter),
                "(auto|cpu|CUDA|hip|İ|[:: +.-]|[0-9]{1,22}){0,4}",
            ],
        ) {
            match Selector::parse(&text) {
                Ok(selector) => {
                    prop_assert_eq!(Selector::parse(&canonical(&selector)).ok(), Some(selector));
                }
                Err(error) => {
                    let shown = error.to_string();
                    prop_assert_eq!(error.kind(), ErrorKind::NoDevice);
                    prop_assert!(shown.contains("is one of auto") || shown.contains("whole number"));
                    prop_assert!(shown.len() < 1000 && !shown.contains(char::is_control), "{}", shown);
                }
            }
        }
    }

    #[test]
    fn case_and_white_space_are_ignored() {
        let expected = Selector { backend: Some("opencl"), index: Some(1) };
        assert_eq!(Selector::parse(" OpenCL\t: 1\r\n").unwrap(), expected);
        assert_eq!(Selector::parse("AUTO\n").unwrap(), AUTO);
    }

    #[test]
    fn errors_name_the_cause() {
        for (text, cause) in [
            ("", "one of auto, cuda"),
            ("gpu", "no device \"gpu\""),
            ("cpu:", "whole number"),
            ("cpu:-1", "whole number"),
            ("cpu:0:0", "whole number"),
            ("cpu:1", "no device \"cpu:1\": this machine has cpu:0"),
        ] {
            let error = select(text).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::NoDevice);
            assert!(error.to_string().contains(cause), "{text:?} gave {error}");
        }
    }
}
