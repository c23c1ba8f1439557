//! The loom models of the pool of threads.

use std::sync::atomic::AtomicUsize;

use wakeline_core::loom::kit::*;

use super::Deferred;
use super::threads::ThreadPool;

fn counting(count: &Arc<AtomicUsize>) -> impl FnOnce() + Send + use<> {
    let count = count.clone();
    move || _ = count.fetch_add(1, Relaxed)
}

#[test]
fn a_job_that_blocks_holds_up_no_later_one() {
    large_model(|| {
        let workers = ThreadPool::start("model", 2).unwrap();
        let [first, second] = [(); 2].map(|()| Arc::new(Token::default()));
        let (waits, gives, done) = (first.clone(), first, second.clone());
        workers.spawn(move || _ = (waits.take(), done.give()));
        workers.spawn(move || gives.give());
        second.take();
    });
}

#[test]
fn settling_waits_for_the_jobs_that_jobs_spawn() {
    large_model(|| {
        let (workers, ran) = (Arc::new(ThreadPool::start("model", 2).unwrap()), Arc::default());
        let (same, job) = (workers.clone(), counting(&ran));
        workers.spawn(move || same.spawn(job));
        workers.settle();
        assert_eq!(ran.load(Relaxed), 1);
    });
}

#[test]
fn a_job_that_races_the_loss_of_the_lent_thread_runs_once() {
    model(|| {
        let ((workers, pool), ran) = (ThreadPool::lent(), Arc::default());
        race(&pool, |pool| pool.abandon(), |_| workers.spawn(counting(&ran)));
        assert_eq!(ran.load(Relaxed), 1);
    });
}

#[test]
fn an_object_that_races_the_end_of_the_pool_is_still_released() {
    struct Object(Arc<Token>);
    impl Drop for Object {
        fn drop(&mut self) {
            self.0.give();
        }
    }
    large_model(|| {
        let (workers, released) =
            (Arc::new(ThreadPool::start("model", 1).unwrap()), Arc::default());
        let object = Deferred::new(Object(Arc::clone(&released)), &workers);
        race(&(), |()| drop(object), |()| drop(workers));
        released.take();
    });
}
