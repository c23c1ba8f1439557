//! The loom model of the wakers of a pipeline's items.

use wakeline_core::loom::kit::*;

use super::tasks::Tasks;
use crate::reactor::Haste;

#[test]
fn each_item_that_is_woken_is_polled_before_the_consumer_sleeps_for_good() {
    for count in [1, 2] {
        large_model(move || {
            let (mut tasks, consumer) = (Tasks::default(), Arc::new(Token::default()));
            let item = |_| Some(Box::pin(woken_from_afar(|| ())));
            let mut items: Vec<_> = (0..count).map(item).collect();
            let mut due = Vec::from_iter(0..count);
            loop {
                for key in due {
                    items[key].take_if(|item| {
                        tasks.poll(key, Haste::Plan, |cx| poll(item, cx.waker())).is_ready()
                    });
                }
                if items.iter().all(Option::is_none) {
                    return;
                }
                if tasks.sleep(&consumer.clone().into()) {
                    consumer.take();
                }
                tasks.fetch_woken();
                due = std::iter::from_fn(|| tasks.next_woken()).collect();
            }
        });
    }
}
