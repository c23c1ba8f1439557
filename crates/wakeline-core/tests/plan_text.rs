//! Wait plans as people type them.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use wakeline_core::{Predict, WaitPlan};

fn canonical(text: &str) -> String {
    text.parse::<WaitPlan>().unwrap().to_string()
}

#[test]
fn fields_left_out_take_their_defaults() {
    assert_eq!(WaitPlan::default().to_string(), "auto");
    assert_eq!(canonical("poll"), "spin");
    assert_eq!([canonical("auto:"), canonical("auto:cpu=.1")], ["auto"; 2]);
    assert_eq!(canonical(" Auto : CPU = 0.050\r\n"), "auto:cpu=0.05");
    assert_eq!(canonical("flag:backstop_us=7"), "flag:park_us=100,backstop_us=7");
    assert_eq!(
        canonical("poll+predict"),
        "spin+predict:margin_us=100,min_sleep_us=50,max_sleep_us=1000000,window=8"
    );
    assert!(canonical("poll+predict:max_sleep_us=9").contains("min_sleep_us=9,max_sleep_us=9"));
}

#[test]
fn an_error_names_what_is_at_fault() {
    let many: String = (1..=17).map(|rows| format!(";rows>={rows}:spin")).collect();
    for (text, cause) in [
        ("", "\"\" is not auto, spin"),
        ("fast", "\"fast\" is not auto, spin"),
        ("auto:x=1", "auto has no field \"x\""),
        ("auto:cpu=5", "cpu is 5.0, but must be a share from 0 to 1"),
        ("auto:cpu=nan", "cpu is NaN"),
        ("auto:cpu=5%", "cpu is \"5%\", but must be a number such as 0.05"),
        ("flag:park=1", "no field \"park\"; it has park_us, backstop_us"),
        ("flag:park_us=-1", "park_us is \"-1\""),
        ("flag:park_us", "park_us is \"\""),
        ("flag:park_us=0", "park_us is 0"),
        ("flag:park_us=1,park_us=2", "park_us is given twice"),
        ("flag:backstop_us=18446744073709551615", "backstop_us is 18446744073709551615"),
        ("block+predict", "predict follows spin or flag, not block"),
        ("spin+guess", "not \"guess\""),
        ("spin+predict:window=65", "window is 65"),
        ("spin+predict:min_sleep_us=9,max_sleep_us=8", "min_sleep_us is 9"),
        ("spin;rows>3:block", "\"rows>3:block\" is not rows>=N"),
        ("spin;rows>=x:block", "rows is \"x\""),
        ("spin;rows>=0:block", "rows>=0"),
        ("spin;rows>=2:block;rows>=2:auto", "rows>=2 is given twice"),
        (&format!("spin{many}"), "16 bands"),
        (&" ".repeat(9000), "9000 bytes"),
    ] {
        let error = text.parse::<WaitPlan>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text:?} gave {error:?}");
    }
}

const TOKENS: &str = "flag : park_us = 5 , backstop_us = 9 + predict : window = 2 , margin_us = 3 \
                      ; rows >= 4 : block ; rows >= 8 : poll + predict";

/// A plan with no bands, made by the constructors.
fn simple_plan() -> impl Strategy<Value = WaitPlan> {
    let time = |least: u64| {
        prop_oneof![least..200, least..=60_000_000, Just(60_000_000)]
            .prop_map(Duration::from_micros)
    };
    let flag = (time(1), time(1)).prop_map(|(park, every)| WaitPlan::flag(park, every).unwrap());
    let watch = prop_oneof![Just(WaitPlan::spin()), flag].boxed();
    let fields = (watch.clone(), time(0), time(0), time(0), 1..=64usize);
    let predicted = fields.prop_map(|(plan, margin, one, other, window)| {
        let mut predict = Predict::default();
        (predict.margin, predict.window) = (margin, window);
        (predict.min_sleep, predict.max_sleep) = (one.min(other), one.max(other));
        plan.predict(predict).unwrap()
    });
    let within = (0.0..=1.0).prop_map(|cpu| WaitPlan::auto_within(cpu).unwrap());
    prop_oneof![Just(WaitPlan::auto()), within, Just(WaitPlan::block()), watch, predicted]
}

fn plan() -> impl Strategy<Value = WaitPlan> {
    let bands =
        prop::collection::btree_map(prop_oneof![1..99usize, 1usize..], simple_plan(), 0..=16);
    (simple_plan(), bands).prop_map(|(plan, bands)| {
        bands.into_iter().fold(plan, |plan, (rows, band)| plan.band(rows, band).unwrap())
    })
}

/// Text is a plan that survives being printed, or gets an error of one line that says what is wrong.
fn is_read_or_refused(text: &str) -> Result<(), TestCaseError> {
    match text.parse::<WaitPlan>() {
        Ok(plan) => prop_assert_eq!(plan.to_string().parse(), Ok(plan)),
        Err(error) => {
            let shown = error.to_string();
            let says = [" is ", " has ", " not ", " would "].iter().any(|it| shown.contains(it));
            prop_assert!(says && !shown.contains(char::is_control), "{}", shown);
        }
    }
    Ok(())
}

const WORDS: &str = "(auto|cpu|spin|poll|block|flag|predict|rows|window|(park|backstop|margin|m(in|ax)_sleep)_us\
                     |>=|[;:,+= -]|[0-9]{1,21}){0,12}";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn case_and_white_space_change_nothing(
        styles in prop::collection::vec((any::<bool>(), "[ \t\r\n\u{a0}]{0,2}"), 40),
    ) {
        let typed: String = TOKENS.split(' ').zip(&styles).map(|(token, (upper, space))| {
            let token = if *upper { token.to_uppercase() } else { token.into() };
            format!("{space}{token}{space}")
        }).collect();
        prop_assert_eq!(canonical(&typed), canonical(&TOKENS.replace(' ', "")));
    }

    #[test]
    fn whatever_parses_survives_being_printed(
        edits in prop::collection::vec((any::<prop::sample::Index>(), "[0-9]{0,21}|[;:,+=é]"), 0..3),
    ) {
        let mut tokens: Vec<&str> = TOKENS.split(' ').collect();
        for (place, token) in &edits {
            *place.get_mut(&mut tokens) = token;
        }
        is_read_or_refused(&tokens.concat())?;
    }

    #[test]
    fn any_plan_is_read_back_however_it_is_typed(plan in plan(), space in "[ \t\r\n]{1,2}") {
        let spaced = |text: String, mark| text.replace(mark, &format!("{space}{mark}{space}"));
        let typed = [";", ":", ",", "+", "="].into_iter().fold(plan.to_string(), spaced);
        let typed = typed.replace(&format!(">{space}="), &format!("{space}>=")).to_uppercase();
        prop_assert_eq!(plan.to_string().parse(), Ok(plan.clone()));
        prop_assert_eq!(typed.parse(), Ok(plan));
    }

    #[test]
    fn a_damaged_plan_is_read_or_refused(
        plan in plan(),
        (place, cut) in (any::<prop::sample::Index>(), 0..12usize),
        patch in prop_oneof![WORDS, "(?s).{0,3}"],
    ) {
        let mut text = plan.to_string();
        let start = place.index(text.len());
        text.replace_range(start..text.len().min(start + cut), &patch);
        is_read_or_refused(&text)?;
    }

    #[test]
    fn any_text_is_read_or_refused(text in prop_oneof![WORDS, "(?s).{0,200}"]) {
        is_read_or_refused(&text)?;
    }
}
