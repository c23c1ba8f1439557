//! What the current thread is in the middle of, and so what it must not do.

use std::cell::Cell;

use crate::support::sync::thread::LocalKey;

/// Whose thread this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The user's: anything goes.
    User,
    /// A driver's, inside a notification: no driver call may be made.
    Callback,
    /// Ours, in work that must not be held up: wakers are left for a visit or a notification.
    Runtime,
}

/// Work that cannot go on until the closure that this thread runs has returned.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Stall {
    /// The thread is in no such closure.
    Nothing,
    /// A stream from `value` on, during its `call`.
    Call { stream: u64, value: u64 },
    /// A device's `run` closures, and its backlogs if this thread also `feeds` them.
    Run { device: u64, feeds: bool },
}

thread_local! {
    // Neither has a destructor, so both still work while other thread-locals are dropped.
    static ROLE: Cell<Role> = const { Cell::new(Role::User) };
    static STALL: Cell<Stall> = const { Cell::new(Stall::Nothing) };
}

fn scoped<T: Copy, R>(key: &'static LocalKey<Cell<T>>, value: T, work: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(key, key.replace(value));
    work()
}

impl Role {
    /// That of this thread.
    #[inline]
    pub fn current() -> Self {
        ROLE.get()
    }

    /// Takes this role during `work`. A callback stays one, whatever it goes on to do.
    pub fn during<R>(self, work: impl FnOnce() -> R) -> R {
        scoped(&ROLE, if may_call_driver() { self } else { Self::Callback }, work)
    }
}

impl Stall {
    /// That of this thread.
    #[inline]
    pub fn current() -> Self {
        STALL.get()
    }

    /// Runs `work`, and notes meanwhile that this thread is in the closure that causes this stall.
    pub fn during<R>(self, work: impl FnOnce() -> R) -> R {
        scoped(&STALL, self, work)
    }
}

/// False inside a notification, where a driver may hold its own locks.
#[inline]
pub fn may_call_driver() -> bool {
    Role::current() != Role::Callback
}
